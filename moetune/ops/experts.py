"""The expert layer, with its routing given."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from moetune.errors import InputError
from moetune.ops.base import Draws, Op
from moetune.spec import (
    EXPERTS,
    LAYER_VARIANTS,
    UNORDERED,
    Key,
    RankShape,
    Shape,
    UnorderedShape,
)
from moetune.spec.sizes import cdiv

if TYPE_CHECKING:
    from torch import Tensor

_USUAL_TOP_K = 8
_QUANTIZE_ELEMENTS = 2**27  # at a time, since quantising makes fp32 copies
# Blocks of normal weights all get about the same scale, which would hide a kernel that reads the
# wrong one. So each block is multiplied by a factor between 2 to the minus this and 2 to this.
_SCALE_OCTAVES = 1.5

_Matrices = tuple["Tensor", "Tensor | None"]  # one for each expert, and their scales if any


@dataclass(frozen=True)
class LayerInputs:
    """One call of the expert layer. No target may change these tensors."""

    hidden: "Tensor"  # [T, H]
    w_up: "Tensor"  # [E, 2F, H] gate first, or [E, F, H] if not gated
    w_down: "Tensor"  # [E, H, F]
    topk_weights: "Tensor"  # [T, top_k] fp32
    topk_ids: "Tensor"  # [T, top_k] int32
    w_up_scale: "Tensor | None" = None  # as the shape's weight format has them
    w_down_scale: "Tensor | None" = None
    # For a `RankShape`: each of all ranks' experts' index on this one, or -1. Ids are then global.
    expert_map: "Tensor | None" = None

    def local_ids(self) -> "Tensor":
        """The ids on this rank, with -1 for a route that goes elsewhere."""
        if self.expert_map is None:
            return self.topk_ids
        return self.expert_map[self.topk_ids].masked_fill(self.topk_ids < 0, -1)


class ExpertsOp(Op[LayerInputs]):
    name = EXPERTS
    variants = LAYER_VARIANTS
    variants_change_results = True

    def shape(self, key: Key) -> Shape:
        if key.hidden is None or key.top_k is None:
            raise InputError("a layer needs H and top-k")
        if key.variant not in self.variants:
            raise InputError(f"a layer's variant is like {UNORDERED} or ep8, not {key.variant!r}")
        sizes = key.experts, key.top_k, key.hidden, key.ffn, key.dtype, key.activation
        return _shape(key.variant, *sizes)

    def assumed_top_k(self, experts: int) -> int:
        return min(_USUAL_TOP_K, experts)

    def active_experts(self, shape: Shape, tokens: int) -> float:
        return shape.experts * (1 - (1 - _share(shape)) ** tokens)

    def row_tiles(self, shape: Shape, tokens: int, block_m: float) -> float:
        return _row_tiles(shape.experts, _share(shape), tokens, block_m)

    def draw_weights(self, shape: Shape, draws: Draws) -> tuple[_Matrices, _Matrices]:
        up = _draw_matrices(shape, shape.up_width, shape.hidden, draws)
        return up, _draw_matrices(shape, shape.hidden, shape.ffn, draws)

    def draw_inputs(
        self, shape: Shape, tokens: int, weights: tuple[_Matrices, _Matrices], draws: Draws
    ) -> LayerInputs:
        (w_up, up_scale), (w_down, down_scale) = weights
        hidden = draws.normal(tokens, shape.hidden)
        topk_weights = draws.normal(tokens, shape.top_k).float().softmax(-1)
        ids = draws.expert_ids(tokens)
        expert_map = None
        if shape.ep_size > 1:  # this rank is the first, and all other routes go to the last expert
            expert_map = ids.new_full((shape.experts * shape.ep_size,), -1)
            expert_map[: shape.experts] = ids.new_tensor(range(shape.experts))
            ids = ids.masked_fill(ids < 0, len(expert_map) - 1)
        scales = up_scale, down_scale
        return LayerInputs(hidden, w_up, w_down, topk_weights, ids, *scales, expert_map)

    def reference(self, shape: Shape, inputs: LayerInputs) -> "Tensor":
        from moetune.ops import reference

        return reference.fused_experts(
            inputs.hidden,
            inputs.w_up,
            inputs.w_down,
            inputs.topk_weights,
            inputs.topk_ids,
            activation=shape.activation,
            w_up_scale=inputs.w_up_scale,
            w_down_scale=inputs.w_down_scale,
            expert_map=inputs.expert_map,
            weights=shape.weights,
        )

    def load(self, shape: Shape, inputs: LayerInputs) -> tuple[int, int]:
        ids = inputs.local_ids().cpu()
        routed = ids[ids >= 0]  # a recording may hold padding, which costs nothing
        return min(len(routed) * shape.ep_size // shape.top_k, len(ids)), len(routed.unique())


@lru_cache(maxsize=16384, typed=True)  # every lookup asks, and a shape checks all of its fields
def _shape(variant: str, *sizes: Any) -> Shape:
    if variant.startswith("ep"):
        return RankShape(*sizes, variant=variant)  # type: ignore[misc]
    return UnorderedShape(*sizes) if variant else Shape(*sizes)


def _share(shape: Shape) -> float:
    """The share of the tokens that go to one expert."""
    return shape.top_k / (shape.experts * shape.ep_size)


def _draw_matrices(shape: Shape, rows: int, columns: int, draws: Draws) -> _Matrices:
    """Weights that keep their input's size, in the shape's format."""
    import torch

    weights, std = shape.weights, columns**-0.5
    block = weights.sharing_a_scale(rows, columns)
    if block is None:
        return weights.quantize(draws.normal(shape.experts, rows, columns, std=std))
    block_rows, block_columns = block
    step = max(1, _QUANTIZE_ELEMENTS // (rows * columns))
    values, scales = [], []
    for first in range(0, shape.experts, step):
        count = min(step, shape.experts - first)
        blocks = draws.normal(count, cdiv(rows, block_rows), cdiv(columns, block_columns))
        factors = (_SCALE_OCTAVES * (blocks / math.sqrt(2)).erf()).exp2()  # erf makes them uniform
        factors = factors.repeat_interleave(block_rows, 1).repeat_interleave(block_columns, 2)
        floats = draws.normal(count, rows, columns, std=std) * factors[:, :rows, :columns]
        piece, scale = weights.quantize(floats)
        assert scale is not None
        values.append(piece)
        scales.append(scale)
    return torch.cat(values), torch.cat(scales)


@lru_cache(maxsize=4096)
def _row_tiles(experts: int, p: float, tokens: int, block_m: float) -> float:
    """An expert gets each token with probability `p`, so its number of rows is binomial."""
    import numpy as np

    if p == 1:
        return experts * math.ceil(tokens / block_m)
    reach = 7 * math.sqrt(tokens * p) + 7
    rows = np.arange(max(0, int(tokens * p - reach)), min(tokens, int(tokens * p + reach)) + 1)
    steps = np.log((tokens - rows[:-1]) / rows[1:] * p / (1 - p))
    log_odds = np.concatenate([[0.0], np.cumsum(steps)])
    odds = np.exp(log_odds - log_odds.max())
    return float(experts * (odds @ np.ceil(rows / block_m)) / odds.sum())
