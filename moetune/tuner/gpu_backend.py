"""The backend that measures on this machine's GPUs, each in a process that may die."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.connection import wait

from moetune.errors import InputError, NoGpuError
from moetune.ops import get_op
from moetune.spec import Config, Device, Origin
from moetune.spec.settings import usable_cores
from moetune.targets import NATIVE, get_target
from moetune.tuner.backend import Readiness
from moetune.tuner.blame import Blame
from moetune.tuner.config_kernels import ConfigKernels
from moetune.tuner.costs import Costs
from moetune.tuner.jobs import DryRun, Fault, Job, Measure, Result, Setup
from moetune.tuner.request import TuneRequest, choose_sampler
from moetune.tuner.routing import parse_routing
from moetune.tuner.workers.builds import Builds
from moetune.tuner.workers.measurer_pool import EndedJob, MeasurerPool
from moetune.tuner.workers.messages import KernelsFound, Limits, Open
from moetune.tuner.workers.processes import Zygote

_MAX_COMPILERS = 64


def start_zygote(target: str) -> Zygote:
    get_target(target).check_installed()
    return Zygote(get_target(target).binding, "moetune.tuner.workers.cuda")


class GpuBackend:
    """See Backend. It passes jobs to the measuring workers, and their kernels to the compilers."""

    origin = Origin.MEASURED
    source: str | None = None

    def __init__(self, request: TuneRequest, zygote: Zygote, limits: Limits | None = None) -> None:
        assert request.shape is not None
        self.target, self.shape = get_target(request.target or NATIVE), request.shape
        self.tokens = request.tokens or get_op(self.shape.op).default_tokens
        self.sampler = choose_sampler(request.sampler, self.target)
        self.routing = parse_routing(request.routing, self.shape)
        self.target.check_shape(self.shape)
        recorded = self.routing.recorded
        if not self.target.takes_padding_ids and recorded is not None and recorded.min() < 0:
            raise InputError(
                f"{request.routing} has ids of -1, which the {self.target.name} target cannot take"
            )
        self.costs = Costs()
        self._zygote, self._gpus, self._limits = zygote, request.gpus, limits or Limits()
        self._opening = Open(self.shape, self.tokens, self.routing, request.seed, self._limits)
        self._setup: Setup | None = None
        self._results: list[tuple[Job, Result]] = []
        self._blame = Blame()
        self._pools = ExitStack()

    def start(self) -> Setup:
        if self._setup is None:
            revision = self.target.revision()  # hashes sources while the workers import torch
            count, forkable = self._zygote.ready(self._limits.start_s)
            self._start_workers(count)
            self._setup = self._joint_setup(self._measurers.setups(), forkable, revision)
        return self._setup

    def _start_workers(self, gpu_count: int) -> None:
        if not gpu_count:
            raise NoGpuError("tuning needs a GPU, and torch finds none; try --replay SWEEP")
        gpus = range(gpu_count) if self._gpus is None else self._gpus
        if max(gpus) >= gpu_count:
            raise InputError(f"there is no GPU {max(gpus)}: {gpu_count} visible, counted from 0")
        pool = MeasurerPool(self._zygote, gpus[: len(self.tokens)], self._opening, self.costs)
        self._measurers = self._pools.enter_context(closing(pool))
        size = self.costs.compile_workers = min(_MAX_COMPILERS, max(1, usable_cores() - 1))
        builds = Builds(self._zygote, size, self._limits, self.costs)
        self._builds = self._pools.enter_context(closing(builds))
        self._kernels = ConfigKernels(builds)
        while self.busy():
            self.wait(math.inf)

    def _joint_setup(self, setups: Sequence[Setup], forkable: bool, revision: str | None) -> Setup:
        """What the workers report, with what only the target's rules know."""
        if len(names := sorted({setup.device.name for setup in setups})) > 1:
            raise InputError(f"one run needs GPUs of one model, not {' and '.join(names)}")
        warnings = [text for setup in setups for text in setup.warnings]
        if not forkable:
            warnings.append("workers cannot be forked here, so they are slow to start")
        first = setups[0]
        defaults = {t: self._default(first.device, t) for t in self.tokens}
        defaults |= {t: self.target.complete(self.shape, c) for t, c in first.defaults.items()}
        toolchain = replace(first.toolchain, kernel_revision=revision)
        return Setup(first.device, toolchain, defaults, warnings)

    def _default(self, device: Device, tokens: int) -> Config:
        default = self.target.default_config(device, self.shape, tokens)
        return self.target.complete(self.shape, default)

    def close(self) -> None:
        self._pools.close()

    def space(self, tokens: int) -> Mapping[str, Sequence[Config]]:
        return self.target.search_space(self.start().device, self.shape, tokens)

    def base(self, tokens: int) -> Config:
        return self._default(self.start().device, tokens)

    def admit(self, tokens: int, config: Config) -> Config | None:
        if self.target.why_illegal(config, self.start().device, self.shape):
            return None
        return self.target.complete(self.shape, config)

    def idle_gpus(self) -> Sequence[bool]:
        return [idle and not self._results for idle in self._measurers.idle()]

    def readiness(self, tokens: int, config: Config) -> Readiness:
        if self._blame.is_suspect(config, self._kernels.ids(tokens, config)):
            return Readiness.SUSPECT
        return self._kernels.readiness(tokens, config)

    def build(self, wanted: Iterable[tuple[int, Config]]) -> bool:
        for tokens, config in wanted:
            if not self._builds.can_start:
                break
            if self.readiness(tokens, config) == Readiness.BUILDING:
                smem_bytes = self.start().device.smem_bytes
                self._builds.start(self._kernels.ids(tokens, config), smem_bytes)
        return self._builds.has_room

    def submit(self, gpu: int, job: Job) -> None:
        if isinstance(job, Measure) and (fault := self._kernels.fault(job.tokens, job.config)):
            self._results.append((job, replace(fault, config=job.config)))
        else:
            self._measurers.submit(gpu, job)

    def abandon(self) -> None:
        self._measurers.abandon()

    def busy(self) -> bool:
        return bool(self._results or self._builds.running or self._measurers.working())

    def wait(self, seconds: float) -> list[tuple[Job, Result]]:
        end = time.monotonic() + (0 if self._results else seconds)
        while True:
            compilers = list(self._builds.running)
            workers = self._measurers.working() + compilers
            timeout = min([end, *(worker.deadline for worker in workers)]) - time.monotonic()
            ready = wait([worker.connection for worker in workers], max(0, timeout))
            now = time.monotonic()
            for worker in compilers:
                if worker.connection in ready or now > worker.deadline:
                    self._builds.collect(worker)
            for ended in self._measurers.collect():
                self._take(ended)
            if now >= end or workers != [*self._measurers.working(), *self._builds.running]:
                results, self._results = self._results, []
                return results

    def _take(self, ended: EndedJob) -> None:
        job, result = ended.job, ended.reply.result
        if isinstance(result, KernelsFound):
            for config, found in result.kernels.items():
                self._kernels.add(job.tokens, config, found)
            return
        if isinstance(result, Fault) and (running := result.config) is not None:
            kernels = self._kernels.ids(job.tokens, running)
            result = self._blame.judge(result, kernels, ended.fresh_worker)
            if isinstance(job, DryRun) and result.config is not None:
                self._kernels.add(job.tokens, running, result)
                return
        elif isinstance(job, Measure) and not isinstance(result, Fault):
            self._blame.acquit(job.config, self._kernels.ids(job.tokens, job.config))
        self._results.append((job, result))
