"""The pool of compile workers, and what became of each kernel."""

import math
from collections import Counter
from collections.abc import Iterable

from moetune.spec import Status
from moetune.tuner.costs import Costs
from moetune.tuner.jobs import Fault
from moetune.tuner.workers.messages import Built, Kernel, Limits
from moetune.tuner.workers.processes import Worker, Zygote


class Builds:
    """Compiles each kernel once, whichever configs and token counts launch it."""

    def __init__(self, zygote: Zygote, size: int, limits: Limits, costs: Costs) -> None:
        self._zygote, self._limits, self._costs = zygote, limits, costs
        self._idle = [self._fork() for _ in range(size)]
        self._uses: Counter[Worker] = Counter()
        self._sources: dict[str, bytes] = {}  # of kernels that have not been started
        self.running: dict[Worker, str] = {}
        self.ended: dict[str, Fault | None] = {}

    def _fork(self) -> Worker:
        return self._zygote.fork("compile", {})

    @property
    def has_room(self) -> bool:
        return bool(self._idle)

    @property
    def can_start(self) -> bool:
        return bool(self._idle and self._sources)

    def add(self, kernel: Kernel) -> None:
        if kernel.id in self.ended or kernel.id in self.running.values():
            return
        if kernel.source is None:
            self.ended[kernel.id] = None
        else:
            self._sources[kernel.id] = kernel.source

    def start(self, ids: Iterable[str], smem_bytes: int) -> None:
        """Start on those of these kernels that need it, while there is room."""
        for kernel_id in ids:
            if self._idle and kernel_id in self._sources:
                worker = self._idle.pop()
                worker.send((self._sources.pop(kernel_id), smem_bytes), self._limits.compile_s)
                self.running[worker] = kernel_id

    def collect(self, worker: Worker) -> None:
        """Take a running worker's result, if it has one or is overdue."""
        try:
            built: Built | None = worker.receive()
        except TimeoutError:
            seconds = self._limits.compile_s
            self._zygote.end(worker)
            built = Built(
                Fault(Status.TIMEOUT, f"compiling took over {seconds:g} s"), seconds, False
            )
        except EOFError:
            detail = f"the compiler died ({self._zygote.end(worker)})"
            built = Built(Fault(Status.COMPILE_ERROR, detail), 0.0, False)
        if built is None:
            return
        self.ended[self.running.pop(worker)] = built.fault
        self._costs.kernels_cached += built.cached
        self._costs.kernels_compiled += not built.cached
        self._costs.compile_cpu_s += built.cpu_s
        self._uses[worker] += 1
        failed = built.fault is not None and built.fault.status != Status.OUT_OF_RESOURCES
        if failed or self._uses[worker] >= self._limits.compiles:
            if not worker.connection.closed:
                self._zygote.end(worker)
            del self._uses[worker]
            worker = self._fork()
        worker.deadline = math.inf
        self._idle.append(worker)

    def close(self) -> None:
        for worker in [*self._idle, *self.running]:
            self._zygote.end(worker)
