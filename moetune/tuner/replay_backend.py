"""The backend that reads its measurements from a recorded sweep. It needs no GPU and no torch."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial

from moetune.errors import InputError
from moetune.formats.sweep import Sweep, read_sweep
from moetune.ops import get_op
from moetune.spec import Config, Device, Origin, Toolchain
from moetune.spec.devices import cautious_device, find_device
from moetune.targets import get_target
from moetune.tuner.backend import Readiness
from moetune.tuner.costs import Costs
from moetune.tuner.jobs import Fault, Job, Measure, Result, Rounds, Setup, Timing
from moetune.tuner.request import TuneRequest, choose_sampler
from moetune.tuner.routing import Routing

_SMEM_SIZES = range(2**16, 2**18 + 1, 2**10)
_MIN_US, _MAX_US = 1e-3, 1e12


class ReplayBackend:
    """See Backend. The search learns a row's status and time only by measuring its config."""

    origin = Origin.REPLAYED

    def __init__(self, request: TuneRequest) -> None:
        assert request.replay is not None
        self._sweep = sweep = read_sweep(request.replay)
        self.target, self.shape, self.routing = get_target(sweep.target), sweep.shape, Routing()
        self.tokens = request.tokens or sweep.tokens
        self.source: str | None = hashlib.sha256(repr(sweep).encode()).hexdigest()[:12]
        self.costs = Costs()
        self._device = find_device(sweep.device) or _infer_device(sweep)
        self._why_illegal = cache(
            partial(self.target.why_illegal, device=self._device, shape=self.shape)
        )
        self._rows = {
            tokens: {self.target.complete(self.shape, config): row for config, row in rows.items()}
            for tokens, rows in sweep.measurements.items()
        }
        self._results: list[tuple[Job, Result]] = []
        self._check(request)
        self.sampler = choose_sampler(request.sampler, self.target)
        # The cost model can read only configs that are the target's.
        if self.sampler == "model" and (warnings := self._warnings()):
            if request.sampler:
                raise InputError(f"the model sampler cannot rank this sweep. {warnings[0]}")
            self.sampler = "tpe"

    def _check(self, request: TuneRequest) -> None:
        given = {"target": request.target, "routing": request.routing.lower()}
        recorded = {"target": self.target.name, "routing": self.routing.name}
        recorded |= asdict(self.shape)
        for name, value in (given | (asdict(request.shape) if request.shape else {})).items():
            if value is not None and value != recorded[name]:
                raise InputError(
                    f"the sweep was recorded with {name} {recorded[name]}, not {value}"
                )
        if missing := sorted(set(self.tokens) - set(self._sweep.tokens)):
            counts = ", ".join(map(str, self._sweep.tokens))
            raise InputError(f"the sweep has no T={missing[0]}; it has {counts}")
        for tokens in self.tokens:
            for latency_us in self._sweep.latencies_us(tokens).values():
                if not _MIN_US <= latency_us <= _MAX_US:
                    raise InputError(f"the sweep has {latency_us:g} us at T={tokens}: not a time")

    def start(self) -> Setup:
        defaults = {t: config for t in self.tokens if (config := self._default(t)) is not None}
        return Setup(self._device, Toolchain(triton=self._sweep.triton), defaults, self._warnings())

    def _warnings(self) -> list[str]:
        return [
            f"T={tokens}: lookups will not use the result, as the {self.target.name} kernel takes "
            f"none of the sweep's configs ({self._why_illegal(next(iter(rows)))})"
            for tokens, rows in self._rows.items()
            if tokens in self.tokens and all(map(self._why_illegal, rows))
        ]

    def _default(self, tokens: int) -> Config | None:
        """The target's default in the sweep's columns, if the sweep has it."""
        default = self.target.default_config(self._device, self.shape, tokens)
        recorded = {name: value for name, value in default.items() if name in self._sweep.columns}
        return self.admit(tokens, Config(recorded))

    def _choices(self, tokens: int) -> list[Config]:
        recorded = list(self._rows[tokens])
        return [config for config in recorded if not self._why_illegal(config)] or recorded

    def space(self, tokens: int) -> Mapping[str, Sequence[Config]]:
        return {"config": self._choices(tokens)}

    def base(self, tokens: int) -> Config:
        return self._default(tokens) or self._choices(tokens)[0]

    def admit(self, tokens: int, config: Config) -> Config | None:
        config = self.target.complete(self.shape, config)
        return config if config in self._choices(tokens) else None

    def idle_gpus(self) -> Sequence[bool]:
        return [not self._results]

    def readiness(self, tokens: int, config: Config) -> Readiness:
        return Readiness.READY

    def build(self, wanted: Iterable[tuple[int, Config]]) -> bool:
        return False

    def submit(self, gpu: int, job: Job) -> None:
        rows, device = self._rows[job.tokens], self._device
        floor = get_op(self.shape.op).floor_us(self.shape, job.tokens, device)
        result: Result
        if not isinstance(job, Measure):
            times = {c: [time] for c in job.configs if (time := rows[c].latency_us) is not None}
            result = Rounds(times, floor)
        elif (latency_us := rows[job.config].latency_us) is not None:
            result = Timing(latency_us, floor)
        else:
            result = Fault(rows[job.config].status, "as recorded", job.config)
        self._results.append((job, result))

    def abandon(self) -> None:
        self._results = []

    def busy(self) -> bool:
        return bool(self._results)

    def wait(self, seconds: float) -> list[tuple[Job, Result]]:
        results, self._results = self._results, []
        return results

    def close(self) -> None:
        self.abandon()


def _infer_device(sweep: Sweep) -> Device:
    """A GPU that the catalogue lacks has at least the shared memory of the configs that ran."""
    cautious, rules = cautious_device(sweep.device), get_target(sweep.target)
    devices = [replace(cautious, smem_bytes=size) for size in _SMEM_SIZES]
    ran = {config for tokens in sweep.tokens for config in sweep.latencies_us(tokens)}
    legal = [config for config in ran if not rules.why_illegal(config, devices[-1], sweep.shape)]

    def fits(device: Device) -> bool:
        return not any(rules.why_illegal(config, device, sweep.shape) for config in legal)

    return devices[bisect_left(devices, True, key=fits)]
