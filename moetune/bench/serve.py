"""`bench serve`: prefill and decode in a real vLLM, with and without the plug-in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from moetune import __version__
from moetune.bench.seeded_model import ENGINE_OPTIONS
from moetune.bench.serve_arm import Arm, Load
from moetune.errors import MoetuneError
from moetune.spec.versions import installed_version

OURS, DEFAULT = "moetune", "default"
LOADS = (
    Load("decode 1", 1, 16, 128),
    Load("decode 16", 16, 16, 64),
    Load("decode 256", 256, 16, 32),
    Load("prefill 16 x 2048", 16, 2048, 1),
)
REPEATS = 3
# Seeded logits lie close together, and rounding changes some routes, so many greedy tokens differ.
LEAST_AGREEMENT = 0.4
METHOD = (
    "seeded weights and prompts; greedy; a load's requests are queued together; "
    f"best of {REPEATS} after one untimed pass"
)
_PACKAGES = ("torch", "triton", "vllm", "flashinfer-python")


@dataclass
class Measured:
    """Of one arm."""

    facts: dict[str, Any]  # its start-up time, and what its worker says of itself
    samples_s: dict[Load, list[float]] = field(default_factory=dict)
    first_tokens: dict[Load, list[int]] = field(default_factory=dict)


@dataclass
class ServeReport:
    config: Mapping[str, Any]
    options: Mapping[str, Any]
    together: bool
    arms: dict[str, Measured] = field(default_factory=dict)
    benchmark = "serve"

    def best_s(self, arm: str, load: Load) -> float:
        return min(self.arms[arm].samples_s[load])

    def speedup(self, load: Load) -> float:
        return self.best_s(DEFAULT, load) / self.best_s(OURS, load)

    def summary(self) -> dict[str, float]:
        ratios = [self.speedup(load) for load in LOADS]
        return {"geomean": geometric_mean(ratios), "worst": min(ratios)}

    def agreement(self) -> float:
        """The share of the requests whose first token is the same in both arms."""
        ours, default = (self.arms[arm].first_tokens for arm in (OURS, DEFAULT))
        return fmean(a == b for one in LOADS for a, b in zip(ours[one], default[one], strict=True))

    def check_agreement(self) -> None:
        if self.agreement() < LEAST_AGREEMENT:
            raise MoetuneError(
                f"only {self.agreement():.0%} of the first tokens agree, so the two engines do "
                "not compute the same model, and their times cannot be compared"
            )

    def to_dict(self) -> dict[str, Any]:
        return {
            "benchmark": self.benchmark,
            "versions": _versions(),
            "method": METHOD,
            "model": self.config,
            "engine_args": self.options,
            "together": self.together,
            "arms": {name: arm.facts for name, arm in self.arms.items()},
            "results": [self._result(load) for load in LOADS],
            "speedup": self.summary(),
            "first_tokens_agree": self.agreement(),
        }

    def _result(self, load: Load) -> dict[str, Any]:
        best_s = {name: self.best_s(name, load) for name in self.arms}
        return load._asdict() | {
            "ms": {name: 1e3 * seconds for name, seconds in best_s.items()},
            "tokens_per_s": {name: load.counted_tokens / s for name, s in best_s.items()},
            "samples_s": {name: arm.samples_s[load] for name, arm in self.arms.items()},
            "speedup": self.speedup(load),
        }

    def table(self) -> tuple[list[str], list[list[object]]]:
        units = {"ms": "ms", "tokens_per_s": "tokens/s"}
        cells = [(arm, figure) for arm in (DEFAULT, OURS) for figure in units]
        rows = [
            [one["name"], *(one[figure][arm] for arm, figure in cells), f"{one['speedup']:.3f}x"]
            for one in map(self._result, LOADS)
        ]
        return ["load", *(f"{arm} {units[figure]}" for arm, figure in cells), "ratio"], rows

    def notes(self) -> Iterator[str]:
        yield "speedup: {geomean:.3f}x geomean, {worst:.3f}x at worst".format(**self.summary())
        yield from (_describe(name, arm.facts) for name, arm in self.arms.items())
        if self.together:
            yield "The engines started side by side, which lengthens both start-ups."
        yield f"{self.agreement():.0%} of the requests' first tokens agree"
        versions = ", ".join(f"{name} {version}" for name, version in _versions().items())
        yield f"{self.arms[OURS].facts['device']}; {versions}"
        yield f"Method: {METHOD}."


def run(
    config: Mapping[str, Any],
    options: Mapping[str, Any],
    together: bool,
    logs: Path,
    tell: Callable[[str], None],
) -> ServeReport:
    """`options` go to both engines. With `together`, both are loaded at once and take turns."""
    report = ServeReport(config, {**ENGINE_OPTIONS, **options}, together)
    with ExitStack() as stack:
        arms = [
            stack.enter_context(closing(Arm(name, plugin, logs / f"serve-{name}.log")))
            for name, plugin in ((OURS, "kernels"), (DEFAULT, None))
        ]
        for group in [arms] if together else [[arm] for arm in arms]:
            _start(group, report, tell)
            _time_in_turns(group, report)
            for arm in group:
                times = (f"{one.name} {1e3 * report.best_s(arm.name, one):.1f} ms" for one in LOADS)
                tell(f"{arm.name}: {', '.join(times)}")
                arm.close()
    return report


def _start(arms: Sequence[Arm], report: ServeReport, tell: Callable[[str], None]) -> None:
    for arm in arms:
        tell(f"Starting the {arm.name} engine, which logs to {arm.log}")
        arm.send((report.config, report.options))
    for arm in arms:
        facts = arm.receive()
        tell(described := _describe(arm.name, facts))
        runs_ours = any(name.startswith("moetune.") for name in facts["experts"])
        if runs_ours != (arm.name == OURS):
            raise MoetuneError(
                f"the wrong kernels run, so nothing is timed. {described}; see {arm.log}"
            )
        report.arms[arm.name] = Measured(facts)


def _time_in_turns(arms: Sequence[Arm], report: ServeReport) -> None:
    for arm in arms:  # the untimed pass, which may compile, so the arms make it side by side
        for load in LOADS:
            arm.send(tuple(load))
    for arm in arms:
        report.arms[arm.name].first_tokens = {load: arm.receive()[1] for load in LOADS}
    for repeat in range(REPEATS):
        for load in LOADS:
            for arm in arms[::-1] if repeat % 2 else arms:
                arm.send(tuple(load))
                report.arms[arm.name].samples_s.setdefault(load, []).append(arm.receive()[0])


def _describe(arm: str, facts: Mapping[str, Any]) -> str:
    classes = ", ".join(f"{name} in {count} layers" for name, count in facts["experts"].items())
    text = f"{arm}: {classes or 'no experts class'}; started in {facts['start_up_s']:.1f} s"
    if facts["warm_up_s"] is None:
        return text
    return f"{text}, of which moetune's warm-up took {facts['warm_up_s']:.1f} s"


def _versions() -> dict[str, str]:
    found = {OURS: __version__} | {package: installed_version(package) for package in _PACKAGES}
    return {name: version for name, version in found.items() if version}
