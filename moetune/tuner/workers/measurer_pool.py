"""The measuring workers as the parent sees them: one on each GPU, replaced when it is spent."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moetune.errors import MoetuneError
from moetune.spec import Config, Status
from moetune.tuner.costs import Costs
from moetune.tuner.jobs import DryRun, Fault, Job, Setup
from moetune.tuner.workers.messages import Busy, Open, Reply
from moetune.tuner.workers.processes import Worker, Zygote, only_gpu


@dataclass(eq=False)
class _Slot:
    """One GPU's current worker."""

    gpu: int
    worker: Worker
    setup: Setup | None = None  # None while it starts
    job: Job | None = None
    submitted_at: float = 0.0
    running: Config | None = None
    fresh: bool = True  # it has launched no config's kernels

    @property
    def idle(self) -> bool:
        return self.setup is not None and self.job is None


class EndedJob(NamedTuple):
    job: Job
    reply: Reply
    fresh_worker: bool  # nothing had run in it before


class MeasurerPool:
    """A worker that dies or is late becomes a Fault of its job."""

    def __init__(self, zygote: Zygote, gpus: Sequence[int], opening: Open, costs: Costs) -> None:
        self._zygote, self._opening, self._costs = zygote, opening, costs
        self._slots = [self._open(gpu) for gpu in gpus]

    def _open(self, gpu: int) -> _Slot:
        worker = self._zygote.fork("measure", only_gpu(gpu, os.environ))
        worker.send(self._opening, self._opening.limits.start_s)
        return _Slot(gpu, worker)

    def setups(self) -> list[Setup]:
        return [slot.setup for slot in self._slots if slot.setup]

    def idle(self) -> list[bool]:
        return [slot.idle for slot in self._slots]

    def working(self) -> list[Worker]:
        """Those that are starting, or have a job."""
        return [slot.worker for slot in self._slots if not slot.idle]

    def submit(self, index: int, job: Job) -> None:
        slot = self._slots[index]
        slot.job, slot.running, slot.submitted_at = job, None, time.monotonic()
        slot.worker.send(job, self._opening.limits.start_s)

    def collect(self) -> list[EndedJob]:
        """Read what the workers have sent, without waiting."""
        ended = []
        for slot in [slot for slot in self._slots if not slot.idle]:
            message = self._receive(slot)
            if isinstance(message, MoetuneError):
                raise message
            if isinstance(message, Setup):
                slot.setup = message
            elif message is not None:
                ended.append(self._end_job(slot, message))
        return ended

    def _receive(self, slot: _Slot) -> Setup | Reply | MoetuneError | None:
        try:
            while isinstance(message := slot.worker.receive(), Busy):
                slot.worker.deadline = time.monotonic() + message.seconds
                slot.running = message.config
        except (EOFError, TimeoutError) as error:
            fault = Fault(Status.CRASH, f"the worker died ({self._zygote.end(slot.worker)})")
            if isinstance(error, TimeoutError):
                fault = Fault(Status.TIMEOUT, "the worker did not answer in time")
            if slot.setup is None:
                log = self._zygote.log_tail()
                return MoetuneError(f"starting GPU {slot.gpu}, {fault.detail}: {log}")
            return Reply(replace(fault, config=slot.running), spent=True, misses=0)
        received: Setup | Reply | MoetuneError | None = message
        return received

    def _end_job(self, slot: _Slot, reply: Reply) -> EndedJob:
        assert slot.job is not None
        ended, slot.job = EndedJob(slot.job, reply, slot.fresh), None
        self._costs.add_job(ended.job, time.monotonic() - slot.submitted_at, reply.misses)
        slot.fresh &= isinstance(ended.job, DryRun)
        if reply.spent:
            self._restart(slot)
        return ended

    def abandon(self) -> None:
        """Give up the jobs in flight."""
        for slot in self._slots:
            if slot.job is not None:
                self._restart(slot)

    def _restart(self, slot: _Slot) -> None:
        self._end(slot)
        self._slots[self._slots.index(slot)] = self._open(slot.gpu)
        self._costs.restarts += 1

    def _end(self, slot: _Slot) -> None:
        if not slot.worker.connection.closed:
            self._zygote.end(slot.worker)

    def close(self) -> None:
        for slot in self._slots:
            self._end(slot)
