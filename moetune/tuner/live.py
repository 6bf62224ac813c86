"""The lab that measures on this machine's GPUs, each in a process that may die."""

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from moetune.errors import InputError, MoetuneError, NoGpuError
from moetune.spec import DEFAULT_TOKENS, Config, Origin, Status
from moetune.targets import Target, get_target
from moetune.tuner.jobs import Fault, Job, Measure, Plan, Result, Setup
from moetune.tuner.lab import Costs, Readiness
from moetune.tuner.request import TuneRequest
from moetune.tuner.routing import parse_routing
from moetune.tuner.workers.builds import Builds
from moetune.tuner.workers.messages import Busy, Limits, Open, Planned, Reply
from moetune.tuner.workers.processes import Worker, Zygote, only_gpu, usable_cores

_MAX_COMPILERS = 64
_DAMAGING = (Status.CRASH, Status.TIMEOUT, Status.WRONG_OUTPUT)


def start_zygote(target: str) -> Zygote:
    get_target(target).check_installed()
    return Zygote(get_target(target).binding, "moetune.tuner.workers.cuda")


@dataclass(eq=False)
class _Lane:
    gpu: int
    worker: Worker
    setup: Setup | None = None  # None while it starts
    job: Job | None = None
    submitted_at: float = 0.0
    running: Config | None = None
    used: bool = False  # it has launched a config's kernels

    @property
    def idle(self) -> bool:
        return self.setup is not None and self.job is None


class LiveLab:
    """See Lab."""

    origin = Origin.MEASURED
    source: str | None = None

    def __init__(self, request: TuneRequest, zygote: Zygote, limits: Limits | None = None) -> None:
        assert request.shape is not None
        self.target, self.shape = request.target or "native", request.shape
        self.tokens = request.tokens or DEFAULT_TOKENS
        self.routing = parse_routing(request.routing, self.shape)
        self._rules.check_shape(self.shape)
        recorded = self.routing.recorded
        if self.target == "vllm" and recorded is not None and recorded.min() < 0:
            raise InputError(f"{request.routing} has ids of -1, which vLLM's kernel cannot take")
        self.costs = Costs()
        self._zygote, self._gpus, self._limits = zygote, request.gpus, limits or Limits()
        self._opening = Open(self.shape, self.tokens, self.routing, request.seed, self._limits)
        self._lanes: list[_Lane] = []
        self._setup: Setup | None = None
        self._plans: dict[tuple[int, Config], tuple[str, ...] | Fault] = {}
        self._results: list[tuple[Job, Result]] = []
        self._proven: set[str | Config] = set()  # kernels and configs that gave a right answer
        self._suspects: list[set[str | Config]] = []  # each set has faulted together

    def start(self) -> Setup:
        if self._setup is not None:
            return self._setup
        count, forkable = self._zygote.ready(self._limits.start_s)
        if not count:
            raise NoGpuError("tuning needs a GPU, and torch finds none; try --replay SWEEP")
        gpus = range(count) if self._gpus is None else self._gpus
        if max(gpus) >= count:
            raise InputError(f"there is no GPU {max(gpus)}: {count} visible, counted from 0")
        self._lanes = [self._open(gpu) for gpu in gpus[: len(self.tokens)]]
        size = self.costs.compile_workers = min(_MAX_COMPILERS, max(1, usable_cores() - 1))
        self._builds = Builds(self._zygote, size, self._limits, self.costs)
        while self.busy():
            self.wait(math.inf)
        setups = [lane.setup for lane in self._lanes if lane.setup]
        if len(names := sorted({setup.device.name for setup in setups})) > 1:
            raise InputError(f"one run needs GPUs of one model, not {' and '.join(names)}")
        warnings = [text for setup in setups for text in setup.warnings]
        if not forkable:
            warnings.append("workers cannot be forked here, so they are slow to start")
        self._setup = replace(setups[0], warnings=warnings)
        return self._setup

    def _open(self, gpu: int) -> _Lane:
        worker = self._zygote.fork("measure", only_gpu(gpu, os.environ))
        worker.send(self._opening, self._limits.start_s)
        return _Lane(gpu, worker)

    def close(self) -> None:
        for lane in self._lanes:
            self._zygote.end(lane.worker)
        if self._lanes:
            self._builds.close()

    @property
    def _rules(self) -> Target:
        return get_target(self.target)

    def space(self, tokens: int) -> Mapping[str, Sequence[Config]]:
        return self._rules.search_space(self.start().device, self.shape, tokens)

    def base(self, tokens: int) -> Config:
        default = self._rules.default_config(self.start().device, self.shape, tokens)
        return self._rules.complete(self.shape, default)

    def accepts(self, tokens: int, config: Config) -> bool:
        return not self._rules.why_illegal(config, self.start().device, self.shape)

    def lanes(self) -> Sequence[bool]:
        return [lane.idle and not self._results for lane in self._lanes]

    def _known_fault(self, tokens: int, config: Config) -> Fault | None:
        plan = self._plans.get((tokens, config), ())
        if isinstance(plan, Fault):
            return plan
        return next(filter(None, map(self._builds.ended.get, plan)), None)

    def _kernels(self, tokens: int, config: Config) -> tuple[str, ...]:
        return () if isinstance(plan := self._plans.get((tokens, config), ()), Fault) else plan

    def readiness(self, tokens: int, config: Config) -> Readiness:
        if (tokens, config) not in self._plans:
            suspect = {config} in self._suspects
            return Readiness.SUSPECT if suspect else Readiness.UNPLANNED
        kernels = self._kernels(tokens, config)
        if any(suspects <= {config, *kernels} for suspects in self._suspects):
            return Readiness.SUSPECT
        if all(kernel in self._builds.ended for kernel in kernels):
            return Readiness.READY
        return Readiness.READY if self._known_fault(tokens, config) else Readiness.BUILDING

    def build(self, wanted: Iterable[tuple[int, Config]]) -> bool:
        for tokens, config in wanted:
            if not self._builds.can_start:
                break
            if self.readiness(tokens, config) == Readiness.BUILDING:
                self._builds.start(self._kernels(tokens, config), self.start().device.smem_bytes)
        return self._builds.has_room

    def submit(self, lane: int, job: Job) -> None:
        if isinstance(job, Measure) and (fault := self._known_fault(job.tokens, job.config)):
            self._results.append((job, replace(fault, config=job.config)))
            return
        chosen = self._lanes[lane]
        chosen.job, chosen.running, chosen.submitted_at = job, None, time.monotonic()
        chosen.worker.send(job, self._limits.start_s)

    def _working(self) -> list[_Lane]:
        return [lane for lane in self._lanes if not lane.idle]

    def abandon(self) -> None:
        for lane in self._working():
            if lane.job is not None:
                self._restart(lane)

    def _restart(self, lane: _Lane) -> None:
        if not lane.worker.connection.closed:
            self._zygote.end(lane.worker)
        self._lanes[self._lanes.index(lane)] = self._open(lane.gpu)
        self.costs.restarts += 1

    def busy(self) -> bool:
        return bool(self._results or self._builds.running or self._working())

    def wait(self, seconds: float) -> list[tuple[Job, Result]]:
        end = time.monotonic() + (0 if self._results else seconds)
        while True:
            lanes, compilers = self._working(), list(self._builds.running)
            workers = [lane.worker for lane in lanes] + compilers
            timeout = min([end, *(worker.deadline for worker in workers)]) - time.monotonic()
            ready = wait([worker.connection for worker in workers], max(0, timeout))
            now = time.monotonic()
            for worker in compilers:
                if worker.connection in ready or now > worker.deadline:
                    self._builds.collect(worker)
            changed = [self._collect(lane) for lane in lanes]
            if any(changed) or len(self._builds.running) < len(compilers) or now >= end:
                results, self._results = self._results, []
                return results

    def _collect(self, lane: _Lane) -> bool:
        """Read what a measurer has sent. True if its job or its start has ended."""
        try:
            while isinstance(message := lane.worker.receive(), Busy):
                lane.worker.deadline = time.monotonic() + message.seconds
                lane.running = message.config
        except (EOFError, TimeoutError) as error:
            fault = Fault(Status.CRASH, f"the worker died ({self._zygote.end(lane.worker)})")
            if isinstance(error, TimeoutError):
                fault = Fault(Status.TIMEOUT, "the worker did not answer in time")
            if lane.setup is None:
                log = self._zygote.log_tail()
                raise MoetuneError(f"starting GPU {lane.gpu}, {fault.detail}: {log}") from None
            message = Reply(replace(fault, config=lane.running), spent=True, misses=0)
        if isinstance(message, MoetuneError):
            raise message
        if isinstance(message, Setup):
            lane.setup = message
        elif isinstance(message, Reply):
            self._finish(lane, message)
        return message is not None

    def _finish(self, lane: _Lane, reply: Reply) -> None:
        job, result, lane.job = lane.job, reply.result, None
        assert job is not None
        self._account(job, time.monotonic() - lane.submitted_at, reply.misses)
        if isinstance(result, Planned):
            for config, found in result.kernels.items():
                if isinstance(found, Fault):
                    self._plans[job.tokens, config] = found
                    continue
                self._plans[job.tokens, config] = tuple(kernel.id for kernel in found)
                for kernel in found:
                    self._builds.add(kernel)
        elif isinstance(result, Fault):
            self._take_fault(lane, job, result)
        else:
            if isinstance(job, Measure):
                self._proven.update((job.config, *self._kernels(job.tokens, job.config)))
            self._results.append((job, result))
        lane.used |= not isinstance(job, Plan)
        if reply.spent:
            self._restart(lane)

    def _take_fault(self, lane: _Lane, job: Job, fault: Fault) -> None:
        config = fault.config
        if config is not None and fault.status in _DAMAGING:
            kernels = self._kernels(job.tokens, config)
            unproven = {part for part in kernels or (config,) if part not in self._proven}
            # A crash, or a fault in kernels that have worked, may be an earlier config's doing.
            if lane.used and (fault.status == Status.CRASH or not unproven):
                config, fault = None, replace(fault, config=None)
            elif unproven:
                self._suspects.append(unproven)  # or each token count would pay for this fault
        if isinstance(job, Plan) and config is not None:
            self._plans[job.tokens, config] = fault
        else:
            self._results.append((job, fault))

    def _account(self, job: Job, seconds: float, misses: int) -> None:
        self.costs.cache_misses += misses
        if isinstance(job, Plan):
            self.costs.plans += len(job.configs)
            self.costs.planning_s += seconds
        elif isinstance(job, Measure):
            self.costs.measuring_s += seconds
        else:
            self.costs.retiming_s += seconds
