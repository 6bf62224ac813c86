"""The bare grouped GEMM. In its key, E is G, H is K, F is N, and T counts all the rows."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from moetune.errors import InputError
from moetune.ops.base import Draws, Op
from moetune.spec import GROUPED_MM, LAYOUTS, GemmShape, Key, Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GemmInputs:
    """One call of grouped_mm. Equal groups take the same kernels as 3d x 3d does."""

    a: "Tensor"  # [rows, K]
    b: "Tensor"  # [G, K, N], stored in the shape's layout
    offs: "Tensor"  # [G] int32, each group's end row


class GroupedMmOp(Op[GemmInputs]):
    name = GROUPED_MM
    variants = LAYOUTS
    variants_change_results = False
    size_names = MappingProxyType({"experts": "G", "ffn": "N", "hidden": "K"})

    def shape(self, key: Key) -> Shape:
        if key.hidden is None or key.top_k is None:
            raise InputError(f"{self.name} needs K (hidden), and a top-k of 1")
        sizes = key.experts, key.top_k, key.hidden, key.ffn
        return GemmShape(*sizes, key.dtype, key.activation, key.variant)

    def assumed_top_k(self, experts: int) -> int:
        return 1  # every key has a top-k, and each row belongs to one group

    def active_experts(self, shape: Shape, tokens: int) -> float:
        return min(shape.experts, tokens)

    def row_tiles(self, shape: Shape, tokens: int, block_m: float) -> float:
        size, longer = divmod(tokens, shape.experts)  # uniform groups are equal
        rest = shape.experts - longer
        return longer * math.ceil((size + 1) / block_m) + rest * math.ceil(size / block_m)

    def draw_weights(self, shape: Shape, draws: Draws) -> "Tensor":
        groups, n, k = shape.experts, shape.ffn, shape.hidden
        if shape.variant == "gnk":
            return draws.normal(groups, n, k, std=k**-0.5).mT
        return draws.normal(groups, k, n, std=k**-0.5)

    def draw_inputs(self, shape: Shape, tokens: int, weights: "Tensor", draws: Draws) -> GemmInputs:
        return GemmInputs(draws.normal(tokens, shape.hidden), weights, draws.group_ends(tokens))

    def reference(self, shape: Shape, inputs: GemmInputs) -> "Tensor":
        from moetune.ops import reference

        return reference.grouped_mm(inputs.a, inputs.b, inputs.offs)

    def load(self, shape: Shape, inputs: GemmInputs) -> tuple[int, int]:
        return len(inputs.a), len(set(inputs.offs.tolist()) - {0})
