"""A ring of one layer's latest expert ids, which the GPU writes and the host reads at any time."""

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.jit.record import record_routes
from moetune.kernels.launcher import launch
from moetune.kernels.schedule import Routes

_BLOCK = 1024


class RouteRing:
    def __init__(self, tokens: int, top_k: int, on_gpu: bool) -> None:
        # Pinned memory can be read with no CUDA call, which could break another thread's capture.
        self._ids = torch.full((tokens, top_k), -1, dtype=torch.int32, device="cpu")
        self._written = torch.zeros(1, dtype=torch.int64, device="cpu")
        if on_gpu:
            self._ids, self._written = self._ids.pin_memory(), self._written.pin_memory()

    def append(self, routes: Routes) -> None:
        capacity = self._ids.numel()
        with checks.on_device_of(routes.ids):
            launch(
                record_routes,
                1,
                *routes.arguments,
                min(routes.ids.numel(), capacity),
                self._ids,
                self._written,
                E=routes.experts,
                CAPACITY=capacity,
                BLOCK=_BLOCK,
            )

    def latest(self) -> Tensor:
        """[tokens, top_k], oldest first."""
        tokens = int(self._written) // self._ids.shape[1]
        return self._ids.roll(-tokens, 0)[max(len(self._ids) - tokens, 0) :]
