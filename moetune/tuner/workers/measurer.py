"""A measuring worker: it runs configs on one GPU, checks their output and times them."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from statistics import median

import torch
import triton

from moetune.errors import MoetuneError
from moetune.spec import Config, Status, Toolchain
from moetune.targets import Binding
from moetune.tuner.finals import is_clear
from moetune.tuner.jobs import DryRun, Fault, Job, Measure, Result, Retime, Rounds, Setup, Timing
from moetune.tuner.workers.cuda import Card, Graph
from moetune.tuner.workers.launches import LaunchHooks
from moetune.tuner.workers.messages import (
    Busy,
    Kernel,
    KernelsFound,
    Open,
    Reply,
    describe,
    fault_of,
)
from moetune.tuner.workers.workload import Workload, Workloads, poisoned_memory

# A trial's stages: more turns, if it is still within this ratio of the best config.
_STAGES = ((2, 1.12), (3, 1.025))
_FIRST_TURNS = 5  # for the config that becomes the anchor
_MIN_ROUNDS, _MAX_ROUNDS, _ROUNDS_PER_BATCH = 6, 60, 3
_HANG_FLOORS = 1000  # the worst config that still ends is a few hundred floors slow


class _WrongOutputError(Exception):
    pass


class _OverwriteError(Exception):
    pass


class Measurer:
    def __init__(
        self, opening: Open, binding: Binding, card: Card, tell: Callable[[Busy], None]
    ) -> None:
        self._opening, self._binding, self._card, self._tell = opening, binding, card, tell
        self._hooks = LaunchHooks(self._compiling)
        self._workloads = Workloads(
            opening.shape, opening.routing, opening.seed, card.device, card.place
        )
        self._anchors: dict[tuple[int, Config], Graph] = {}
        self._busy = Busy(opening.limits.start_s, None)
        self._status = Status.CRASH  # what an unknown exception means at this moment
        self._warm = False
        self._jobs = 0

    def setup(self) -> Setup:
        shape, card = self._opening.shape, self._card
        versions = triton.__version__, str(torch.__version__), card.driver
        default = getattr(self._binding, "default_config", None)
        defaults = {t: default(shape, t) for t in self._opening.tokens} if default else {}
        return Setup(card.device, Toolchain(*versions), defaults, card.warnings())

    def answer(self, job: Job) -> Reply:
        limits, misses = self._opening.limits, self._hooks.misses
        self._jobs += 1
        result: Result | KernelsFound
        try:
            result = self._do(job)
        except _WrongOutputError as error:
            result = Fault(Status.WRONG_OUTPUT, str(error), self._blame_for_wrong_output(job))
        except _OverwriteError as error:
            result = Fault(Status.WRONG_OUTPUT, str(error), self._busy.config)
        except Exception as error:
            result = fault_of(error, self._busy.config, self._status)
        # A kernel that was refused never ran, so it has damaged nothing.
        damaged = isinstance(result, Fault) and result.status != Status.OUT_OF_RESOURCES
        worn = self._jobs >= limits.jobs or self._hooks.loaded_count >= limits.loaded_kernels
        return Reply(result, damaged or worn, self._hooks.misses - misses)

    def _do(self, job: Job) -> KernelsFound | Timing | Rounds:
        if job.tokens not in self._workloads:
            self._announce(Busy(self._opening.limits.start_s, None))
        work = self._workloads[job.tokens]
        match job:
            case DryRun():
                return KernelsFound({config: self._dry_run(work, config) for config in job.configs})
            case Measure():
                return self._measure(work, job)
            case Retime():
                return self._retime(work, job)

    def _announce(self, busy: Busy) -> None:
        self._busy = busy
        self._tell(busy)

    def _start(self, work: Workload, config: Config | None) -> None:
        slowest_s = _HANG_FLOORS * (work.floor_us or 1e4) / 1e6
        self._announce(Busy(self._opening.limits.launch_s + slowest_s, config))

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        busy = self._busy
        self._announce(Busy(self._opening.limits.compile_s, busy.config))
        self._status = Status.COMPILE_ERROR
        yield
        self._status = Status.CRASH
        self._announce(busy)

    def _dry_run(self, work: Workload, config: Config) -> list[Kernel] | Fault:
        limits = self._opening.limits
        # A target may load libraries on its first call, and build some of its own on any.
        self._announce(Busy(limits.compile_s if self._warm else limits.start_s, config))
        found: list[Kernel] | Fault
        try:
            with self._hooks.dry_run() as found:
                self._binding.bind(self._opening.shape, work.calls[-1], config)()
            self._warm = True
        except Exception as error:
            found = fault_of(error, config, Status.CRASH)
            if found.status == Status.OUT_OF_MEMORY:
                raise
        self._card.synchronize()  # raises if the target's other kernels have broken the context
        return found

    def _check(self, work: Workload, output: torch.Tensor) -> None:
        if reason := work.why_wrong(output):
            raise _WrongOutputError(reason)

    def _capture(self, work: Workload, config: Config) -> Graph:
        """Run the config once, which also loads its kernels, and capture it if it is right."""
        if not self._warm:
            self._dry_run(work, config)
        self._start(work, config)
        calls = [self._binding.bind(self._opening.shape, inputs, config) for inputs in work.calls]
        with poisoned_memory():
            output = calls[-1]()
        self._check(work, output)
        if not work.is_intact():
            raise _OverwriteError("it wrote to the layer's inputs")
        return self._card.capture(calls)

    def _blame_for_wrong_output(self, job: Job) -> Config | None:
        """Nobody, if the anchor is wrong too: then an earlier config has overwritten the inputs."""
        if isinstance(job, Measure) and job.anchor is not None:
            if self._busy.config == job.anchor:
                return None
            anchor = self._anchors[job.tokens, job.anchor]
            try:
                anchor.replay()
                self._check(self._workloads[job.tokens], anchor.output)
            except _WrongOutputError:
                return None
        return self._busy.config

    def _time_us(self, work: Workload, graphs: list[Graph]) -> list[float]:
        return [elapsed_us / len(work.calls) for elapsed_us in self._card.time_us(graphs)]

    def _measure(self, work: Workload, job: Measure) -> Timing:
        if job.anchor is None:
            graph = self._anchors[job.tokens, job.config] = self._capture(work, job.config)
            return Timing(median(self._time_us(work, [graph] * _FIRST_TURNS)), work.floor_us)
        if (job.tokens, job.anchor) not in self._anchors:
            self._anchors[job.tokens, job.anchor] = self._capture(work, job.anchor)
        pair = [self._anchors[job.tokens, job.anchor], self._capture(work, job.config)]
        times_us = self._time_us(work, pair)
        for stage, (turns, limit) in enumerate(_STAGES):
            if median(times_us[1::2]) > median(times_us[::2]) * job.best_ratio * limit:
                break
            # A graph's first launch also uploads it, so that one only serves to drop losers.
            times_us = (times_us if stage else []) + self._time_us(work, pair * turns)
        return Timing(median(times_us[1::2]), work.floor_us, median(times_us[::2]))

    def _retime(self, work: Workload, job: Retime) -> Rounds:
        deadline = time.monotonic() + job.seconds
        graphs = [self._capture(work, config) for config in job.configs]
        samples_us: list[list[float]] = [[] for _ in graphs]
        shuffler, count = random.Random(self._opening.seed), len(graphs)
        self._start(work, None)
        self._time_us(work, graphs * 2)
        while (done := len(samples_us[0])) < _MAX_ROUNDS:
            if done >= _MIN_ROUNDS and time.monotonic() > deadline:
                break
            if job.until_clear and is_clear(dict(zip(job.configs, samples_us, strict=True))):
                break
            self._start(work, None)
            order = [
                i for _ in range(_ROUNDS_PER_BATCH) for i in shuffler.sample(range(count), count)
            ]
            for i, sample in zip(
                order, self._time_us(work, [graphs[i] for i in order]), strict=True
            ):
                samples_us[i].append(sample)
        warnings = self._card.warnings()
        for config, graph in zip(job.configs, graphs, strict=True):
            self._start(work, config)
            graph.output.fill_(torch.nan)
            graph.replay()
            self._check(work, graph.output)
        return Rounds(dict(zip(job.configs, samples_us, strict=True)), work.floor_us, warnings)


def serve(connection: Connection, binding: Binding, card_type: type[Card]) -> None:
    opening: Open = connection.recv()
    torch.set_grad_enabled(False)
    try:
        card = card_type()
        if check_shape := getattr(binding, "check_shape", None):
            check_shape(opening.shape)
        measurer = Measurer(opening, binding, card, connection.send)
        connection.send(measurer.setup())
    except MoetuneError as error:
        connection.send(error)
        return
    except Exception as error:
        connection.send(MoetuneError(f"the layer could not be set up: {describe(error)}"))
        return
    while True:
        connection.send(measurer.answer(connection.recv()))
