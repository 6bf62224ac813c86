"""The GPU as a measurer sees it: graphs, timers and health. ROCm goes through the same calls."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from moetune.spec.devices import local_device

_NOT_INITIALIZED = 3
_HEAD_START_CYCLES = 300_000
_OWN_BYTES = 3 * 2**30  # more than a context and the driver's reserve take
# NVML's bits for hardware slowdown, thermal slowdowns and the power brake. The software power cap
# is left out: a healthy card reaches it in any large GEMM.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80


@dataclass(frozen=True)
class Graph:
    """Captured calls. `output` is the last call's, and is valid until another graph runs."""

    replay: Callable[[], None]
    output: torch.Tensor
    calls: object = None  # the graph reads the tensors that they hold, so they must outlive it


class Card:
    """The first visible GPU. Creating one starts CUDA."""

    @staticmethod
    def count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def started() -> bool:
        """Whether this process has started the GPU's driver, which a forked child cannot use."""
        if torch.cuda.is_initialized() or torch.version.hip:
            return True
        try:
            status = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        except OSError:
            return False
        return bool(status != _NOT_INITIALIZED)

    def __init__(self) -> None:
        self.device = local_device(0)
        self.place = torch.device("cuda", 0)
        self.driver: str | None = None
        self._nvml: Any = None
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        self._foreign_bytes = total_bytes - free_bytes
        # The default stream cannot be captured, so everything runs on one other stream.
        torch.cuda.set_stream(torch.cuda.Stream())
        self._pool = torch.cuda.graph_pool_handle()
        self._filler = torch.zeros(self.device.l2_bytes // 2, device=self.place)  # twice the L2
        self._events: list[torch.cuda.Event] = []
        # A pool is released with its last graph, and cannot be used again after that.
        self._filler.sum()
        self._keeper = self.capture([self._filler.sum])
        self.time_us([self._keeper])
        with suppress(Exception):  # NVML is absent on ROCm and refused in some sandboxes
            import pynvml

            pynvml.nvmlInit()
            self.driver = str(pynvml.nvmlSystemGetDriverVersion())
            uuid = torch.cuda.get_device_properties(0).uuid
            self._nvml = pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def capture(self, calls: Sequence[Callable[[], torch.Tensor]]) -> Graph:
        # torch.cuda.graph would also empty the allocator's cache, which costs more than a trial.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        for call in calls:
            output = call()
        graph.capture_end()
        return Graph(graph.replay, output, calls)

    def time_us(self, graphs: Sequence[Graph]) -> list[float]:
        """Run each graph once, in order, from a cold L2 cache."""
        while len(self._events) < 2 * len(graphs):
            self._events.append(torch.cuda.Event(enable_timing=True))
        pairs = list(zip(self._events[::2], self._events[1::2], graphs, strict=False))
        # The host gets ahead of the GPU here and stays ahead, so no launch delay is timed.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for start, end, graph in pairs:
            self._filler.sum()  # a read, as written lines would be written back on the clock
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end, _ in pairs]

    def warnings(self) -> list[str]:
        """Reasons to doubt this card's timings now."""
        shared, throttled = self._foreign_bytes > _OWN_BYTES, False
        if self._nvml is not None:
            nvml, handle = self._nvml
            with suppress(nvml.NVMLError):
                shared |= len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) > 1
            with suppress(nvml.NVMLError, AttributeError):
                throttled = bool(nvml.nvmlDeviceGetCurrentClocksEventReasons(handle) & _THROTTLED)
        found = {
            "the GPU is shared with another process, which can distort timings": shared,
            "the GPU is throttling for heat or power, which can distort timings": throttled,
        }
        return [text for text, applies in found.items() if applies]
