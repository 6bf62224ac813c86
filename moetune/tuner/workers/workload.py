"""The tensors that an op is measured on, and the output that it must give."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from moetune.ops import get_op, reference
from moetune.spec import Device, Shape
from moetune.tuner.routing import Routing

# One timed graph calls the layer until this many L2 caches' worth of bytes have been read, each
# call on other weights. That also makes the graph long enough to time.
_L2_MULTIPLE = 8
_MAX_CALLS = 8


@dataclass(frozen=True)
class Workload:
    """The calls of one token count. Every config gets the same ones."""

    calls: list[Any]  # the op's inputs
    expected: torch.Tensor  # of the last call
    floor_us: float | None  # of one call
    fingerprint: torch.Tensor
    tolerance: float  # of `output_error`

    def why_wrong(self, output: torch.Tensor) -> str | None:
        """What is wrong with this as the last call's output, if anything."""
        error = reference.output_error(output, self.expected)
        if error <= self.tolerance:
            return None
        return f"a row is off by {error:.3g}; the tolerance is {self.tolerance:g}"

    def is_intact(self) -> bool:
        """Whether no kernel has written to the checked call's inputs, or to its reference."""
        return torch.equal(_fingerprint(self.calls[-1], self.expected), self.fingerprint)


def _fingerprint(inputs: object, expected: torch.Tensor) -> torch.Tensor:
    tensors = [tensor for tensor in (*vars(inputs).values(), expected) if tensor is not None]
    stored = (tensor if tensor.is_contiguous() else tensor.mT for tensor in tensors)  # no copy
    raw = (tensor.flatten().view(torch.uint8) for tensor in stored)
    return torch.stack([data[: len(data) // 8 * 8].view(torch.int64).sum() for data in raw])


class _Draws:
    """See `ops.Draws`. `index` tells apart the calls of one token count."""

    def __init__(self, shape: Shape, routing: Routing, seed: int, place: torch.device) -> None:
        self._shape, self._routing, self._seed, self._place = shape, routing, seed, place
        self.dtype = getattr(torch, shape.weights.token_dtype)
        self._generator = torch.Generator(place).manual_seed(seed)
        self._index = 0

    def begin_call(self, tokens: int, index: int) -> None:
        """A call's tensors depend on the seed, the token count and the index alone."""
        self._generator.manual_seed(hash((self._seed, tokens, index)) % 2**63)
        self._index = index

    def normal(self, *size: int, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(size, dtype=self.dtype, device=self._place)
        return values.normal_(std=std, generator=self._generator)

    def expert_ids(self, tokens: int) -> torch.Tensor:
        ids = self._routing.draw(self._shape, tokens, self._seed, self._index)
        return torch.from_numpy(ids).to(self._place)

    def group_ends(self, rows: int) -> torch.Tensor:
        sizes = self._routing.group_sizes(self._shape, rows, self._seed, self._index)
        return torch.from_numpy(sizes.cumsum()).to(self._place, torch.int32)


class Workloads:
    """One shape's weights, and a workload for each token count, made on first use."""

    def __init__(
        self, shape: Shape, routing: Routing, seed: int, device: Device, place: torch.device
    ) -> None:
        self._shape, self._op, self._device = shape, get_op(shape.op), device
        self._draws = _Draws(shape, routing, seed, place)
        copies = self._repeats(self._op.moved_bytes(shape, 0, shape.experts))
        self._weights = [self._op.draw_weights(shape, self._draws) for _ in range(copies)]
        self._made: dict[int, Workload] = {}

    def __contains__(self, tokens: int) -> bool:
        return tokens in self._made

    def __getitem__(self, tokens: int) -> Workload:
        if tokens not in self._made:
            self._made[tokens] = self._make(tokens)
        return self._made[tokens]

    def _repeats(self, size_bytes: float) -> int:
        return min(_MAX_CALLS, math.ceil(_L2_MULTIPLE * self._device.l2_bytes / size_bytes))

    def _inputs(self, tokens: int, index: int) -> Any:
        self._draws.begin_call(tokens, index)
        weights = self._weights[index % len(self._weights)]
        return self._op.draw_inputs(self._shape, tokens, weights, self._draws)

    def _make(self, tokens: int) -> Workload:
        shape, op = self._shape, self._op
        count = self._repeats(op.moved_bytes(shape, tokens, op.active_experts(shape, tokens)))
        calls = [self._inputs(tokens, index) for index in range(count)]
        expected = op.reference(shape, calls[-1])
        with poisoned_memory():  # so that torch loads the check's kernels outside any trial
            reference.output_error(torch.empty_like(expected, dtype=self._draws.dtype), expected)
        fingerprint = _fingerprint(calls[-1], expected)
        return Workload(
            calls, expected, self._floor_us(calls), fingerprint, shape.weights.tolerance
        )

    def _floor_us(self, calls: list[Any]) -> float | None:
        floors_us = []
        for call in calls:
            tokens, active_experts = self._op.load(self._shape, call)
            floor_us = self._op.floor_us(self._shape, tokens, self._device, active_experts)
            if floor_us is None:
                return None
            floors_us.append(floor_us)
        return fmean(floors_us)


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Within this, torch.empty gives NaNs and huge integers.

    Otherwise it would hand out the last config's buffers, in which the right answer still lies.
    """
    # The public switch imports Inductor as well, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)
