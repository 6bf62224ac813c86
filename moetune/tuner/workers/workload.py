"""The tensors that an op is measured on, and the output that it must give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Generic, TypeVar

import numpy as np
import torch

from moetune.floor import expected_active_experts, floor_us, layer_bytes
from moetune.kernels import reference
from moetune.spec import Device, Shape
from moetune.tuner.routing import Routing
from moetune.tuner.targets.base import GemmInputs, LayerInputs

# One timed graph calls the layer until this many L2 caches' worth of bytes have been read, each
# call on other weights. That also makes the graph long enough to time.
_L2_MULTIPLE = 8
_MAX_CALLS = 8
_QUANTIZE_ELEMENTS = 2**27

_Weights = tuple[torch.Tensor, torch.Tensor | None]  # with their scales, if any
Inputs = TypeVar("Inputs")  # the tensors of one call
Weights = TypeVar("Weights")


@dataclass(frozen=True)
class WorkloadOf(Generic[Inputs]):
    """The calls of one token count. Every config gets the same ones."""

    calls: list[Inputs]
    expected: torch.Tensor  # of the last call
    floor_us: float | None  # of one call
    fingerprint: torch.Tensor

    def is_intact(self) -> bool:
        """Whether no kernel has written to the checked call's inputs, or to its reference."""
        return torch.equal(_fingerprint(self.calls[-1], self.expected), self.fingerprint)


Workload = WorkloadOf[LayerInputs]


def _fingerprint(inputs: object, expected: torch.Tensor) -> torch.Tensor:
    tensors = [tensor for tensor in (*vars(inputs).values(), expected) if tensor is not None]
    stored = (tensor if tensor.is_contiguous() else tensor.mT for tensor in tensors)  # no copy
    raw = (tensor.flatten().view(torch.uint8) for tensor in stored)
    return torch.stack([data[: len(data) // 8 * 8].view(torch.int64).sum() for data in raw])


class WorkloadsOf(ABC, Generic[Inputs, Weights]):
    """One shape's weights, and a workload for each token count, made on first use."""

    def __init__(
        self, shape: Shape, routing: Routing, seed: int, device: Device, place: torch.device
    ) -> None:
        self._shape, self._routing, self._seed = shape, routing, seed
        self._device, self._place = device, place
        self._dtype = torch.float16 if shape.dtype == "fp16" else torch.bfloat16
        self._generator = torch.Generator(place).manual_seed(seed)
        copies = self._repeats(layer_bytes(shape, 0, shape.experts))
        self._weights = [self._draw_weights() for _ in range(copies)]
        self._made: dict[int, WorkloadOf[Inputs]] = {}

    @abstractmethod
    def _draw_weights(self) -> Weights: ...

    @abstractmethod
    def _draw_inputs(self, tokens: int, index: int, weights: Weights) -> Inputs: ...

    @abstractmethod
    def _reference(self, call: Inputs) -> torch.Tensor: ...

    @abstractmethod
    def _work(self, call: Inputs) -> tuple[int, int]:
        """How many tokens the call really serves, and how many experts it reads."""

    def _repeats(self, size_bytes: float) -> int:
        return min(_MAX_CALLS, math.ceil(_L2_MULTIPLE * self._device.l2_bytes / size_bytes))

    def _normal(self, *size: int, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(size, dtype=self._dtype, device=self._place)
        return values.normal_(std=std, generator=self._generator)

    def _inputs(self, tokens: int, index: int) -> Inputs:
        """One call's tensors. They depend on the seed, the token count and the index alone."""
        self._generator.manual_seed(hash((self._seed, tokens, index)) % 2**63)
        return self._draw_inputs(tokens, index, self._weights[index % len(self._weights)])

    def __contains__(self, tokens: int) -> bool:
        return tokens in self._made

    def __getitem__(self, tokens: int) -> WorkloadOf[Inputs]:
        if tokens not in self._made:
            self._made[tokens] = self._make(tokens)
        return self._made[tokens]

    def _make(self, tokens: int) -> WorkloadOf[Inputs]:
        shape = self._shape
        count = self._repeats(layer_bytes(shape, tokens, expected_active_experts(shape, tokens)))
        calls = [self._inputs(tokens, index) for index in range(count)]
        expected = self._reference(calls[-1])
        with poisoned_memory():  # so that torch loads the check's kernels outside any trial
            reference.output_error(torch.empty_like(expected, dtype=self._dtype), expected)
        return WorkloadOf(calls, expected, self._floor_us(calls), _fingerprint(calls[-1], expected))

    def _floor_us(self, calls: list[Inputs]) -> float | None:
        shape, tflops, bandwidth_gbs = self._shape, self._device.tflops, self._device.bandwidth_gbs
        if tflops is None or bandwidth_gbs is None:
            return None
        return fmean(
            floor_us(shape, tokens, tflops, bandwidth_gbs, active)
            for tokens, active in map(self._work, calls)
        )


class Workloads(WorkloadsOf[LayerInputs, tuple[_Weights, _Weights]]):
    """Of the expert layer."""

    def _draw_weights(self) -> tuple[_Weights, _Weights]:
        shape = self._shape
        return self._draw(shape.up_width, shape.hidden), self._draw(shape.hidden, shape.ffn)

    def _draw(self, rows: int, columns: int) -> _Weights:
        experts, std = self._shape.experts, columns**-0.5
        if self._shape.dtype != "fp8_block":
            return self._normal(experts, rows, columns, std=std), None
        step = max(1, _QUANTIZE_ELEMENTS // (rows * columns))
        pieces = [
            reference.quantize_weights(self._normal(min(step, left), rows, columns, std=std))
            for left in range(experts, 0, -step)
        ]
        weights, scales = zip(*pieces, strict=True)
        return torch.cat(weights), torch.cat(scales)

    def _draw_inputs(
        self, tokens: int, index: int, weights: tuple[_Weights, _Weights]
    ) -> LayerInputs:
        shape = self._shape
        ids = self._routing.draw(shape, tokens, self._seed, index)
        (w_up, up_scale), (w_down, down_scale) = weights
        return LayerInputs(
            self._normal(tokens, shape.hidden),
            w_up,
            w_down,
            self._normal(tokens, shape.top_k).float().softmax(-1),
            torch.from_numpy(ids).to(self._place),
            up_scale,
            down_scale,
        )

    def _reference(self, call: LayerInputs) -> torch.Tensor:
        return reference.fused_experts(
            call.hidden, call.w_up, call.w_down, call.topk_weights, call.topk_ids,
            activation=self._shape.activation,
            w_up_scale=call.w_up_scale, w_down_scale=call.w_down_scale,
        )  # fmt: skip

    def _work(self, call: LayerInputs) -> tuple[int, int]:
        routed = call.topk_ids.cpu().numpy()
        routed = routed[routed >= 0]  # a recording may hold padding, which costs nothing
        return routed.size // self._shape.top_k, np.unique(routed).size


class GemmWorkloads(WorkloadsOf[GemmInputs, torch.Tensor]):
    """Of grouped_mm. Equal groups take the same kernels as 3d x 3d does."""

    def _draw_weights(self) -> torch.Tensor:
        groups, n, k = self._shape.experts, self._shape.ffn, self._shape.hidden
        if self._shape.variant == "gnk":
            return self._normal(groups, n, k, std=k**-0.5).mT
        return self._normal(groups, k, n, std=k**-0.5)

    def _draw_inputs(self, tokens: int, index: int, weights: torch.Tensor) -> GemmInputs:
        ends = self._routing.group_sizes(self._shape, tokens, self._seed, index).cumsum()
        offs = torch.from_numpy(ends).to(self._place, torch.int32)
        return GemmInputs(self._normal(tokens, self._shape.hidden), weights, offs)

    def _reference(self, call: GemmInputs) -> torch.Tensor:
        return reference.grouped_mm(call.a, call.b, call.offs)

    def _work(self, call: GemmInputs) -> tuple[int, int]:
        return len(call.a), len(set(call.offs.tolist()) - {0})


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
