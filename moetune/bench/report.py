"""What a benchmark found, as a JSON document and as a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module, util
from statistics import geometric_mean
from typing import Any

from moetune import __version__
from moetune.bench.contest import OURS, ROUNDS, Outcome
from moetune.errors import InputError
from moetune.spec import Device
from moetune.spec.versions import installed_version
from moetune.targets.native.revision import native_revision
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.messages import describe

_PACKAGES = (
    "torch", "triton", "vllm", "flashinfer-python", "tileops", "deep_gemm", "humming-kernels",
)  # fmt: skip
# Our modules that need a peer's package.
_PEER_PACKAGES = {
    "moetune.bench.vllm_peers": "vllm",
    "moetune.bench.vllm_layers": "vllm",
    "moetune.bench.flashinfer_peer": "flashinfer",
}


@dataclass
class Row:
    case: dict[str, Any]  # what was run
    floor_us: float | None
    outcome: Outcome
    shown: dict[str, Any] = field(default_factory=dict)  # further columns of the table
    details: dict[str, Any] = field(default_factory=dict)  # for the document alone

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.case.items())

    @property
    def speedup(self) -> dict[str, float]:
        """Each other contender's time over ours."""
        times_us = self.outcome.latency_us
        return {name: us / times_us[OURS] for name, us in times_us.items() if name != OURS}

    def to_dict(self) -> dict[str, Any]:
        figures = {"floor_us": self.floor_us, **asdict(self.outcome), "speedup": self.speedup}
        return self.case | figures | self.shown | self.details


@dataclass
class Report:
    benchmark: str
    card: Card
    on_row: Callable[[Row], None] = lambda row: None
    rows: list[Row] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # peers that never ran, and why

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.on_row(row)

    def import_peers(self, modules: Mapping[str, str], wanted: Sequence[str] | None) -> list[str]:
        """The wanted peers whose module loads; all by default. The rest are noted as missing."""
        if unknown := sorted(set(wanted or ()) - set(modules)):
            raise InputError(f"the peers are {', '.join(modules)}, not {', '.join(unknown)}")
        for name, module in modules.items():
            if wanted is not None and name not in wanted:
                self.missing[name] = "left out by --peers"
                continue
            try:
                import_module(module)
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else describe(error)
                package = _PEER_PACKAGES.get(module, module.partition(".")[0])
                self.missing[name] = cause if util.find_spec(package) else "not installed"
        return [name for name in modules if name not in self.missing]

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.outcome.latency_us))

    @property
    def versions(self) -> dict[str, str]:
        found = {"moetune": __version__, "kernels": native_revision(), "driver": self.card.driver}
        found |= {package: installed_version(package) for package in _PACKAGES}
        return {name: version for name, version in found.items() if version}

    @property
    def method(self) -> str:
        return (
            f"outputs checked; CUDA graphs from a cold L2 cache; median of {ROUNDS} shuffled "
            "rounds; floors at the datasheet's peak rates"
        )

    def summary(self) -> dict[str, dict[str, float]]:
        """Our speedup over each other contender, on the rows that it ran."""
        ratios = {n: [r.speedup[n] for r in self.rows if n in r.speedup] for n in self.contenders}
        return {
            name: {"geomean": geometric_mean(found), "worst": min(found), "rows": len(found)}
            for name, found in ratios.items()
            if found
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "benchmark": self.benchmark,
            "device": self.card.device.name,
            "versions": self.versions,
            "method": self.method,
            "results": [row.to_dict() for row in self.rows],
            "speedup": self.summary(),
            "missing": self.missing,
            "warnings": self.card.warnings(),
        }

    def table(self) -> tuple[list[str], list[list[object]]]:
        """Column names and rows. Times are in microseconds."""
        peers = [name for name in self.contenders if name != OURS]
        shown = list(dict.fromkeys(name for row in self.rows for name in row.shown))
        columns = [*self.rows[0].case, "floor us", f"{OURS} us", *shown]
        columns += [column for name in peers for column in (f"{name} us", "ratio")]
        lines = []
        for row in self.rows:
            times_us, speedup = row.outcome.latency_us, row.speedup
            line = [*row.case.values(), row.floor_us, times_us[OURS], *map(row.shown.get, shown)]
            for name in peers:
                line += [times_us.get(name), f"{speedup[name]:.3f}x" if name in speedup else None]
            lines.append(line)
        return columns, lines

    def notes(self) -> Iterable[str]:
        for name, found in self.summary().items():
            yield (
                f"speedup over {name}: {found['geomean']:.3f}x geomean, {found['worst']:.3f}x at "
                f"worst, on {found['rows']} of {len(self.rows)} rows"
            )
        skips = [skip for row in self.rows for skip in row.outcome.skipped.items()]
        for name, reason in dict.fromkeys(skips):
            yield f"{name} was not timed on {skips.count((name, reason))} rows: {reason}"
        for name, reason in self.missing.items():
            yield f"{name} was not run: {reason}"
        yield from (f"warning: {warning}" for warning in self.card.warnings())
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        yield f"{self.card.device.name}; {versions}"
        yield f"Method: {self.method}."


def roofline_us(device: Device, flops: float, moved_bytes: float) -> float | None:
    """The floor of 16-bit work, if the device's peak rates are known."""
    if device.tflops is None or device.bandwidth_gbs is None:
        return None
    return max(flops / (device.tflops * 1e6), moved_bytes / (device.bandwidth_gbs * 1e3))
