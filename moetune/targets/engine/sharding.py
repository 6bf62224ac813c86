"""What both engines do with blocks and groups of scales that a rank's share cuts through."""

from typing import TYPE_CHECKING

from moetune.spec import FP8_BLOCK, Shape
from moetune.targets.engine.formats import group_size, in_halved_groups
from moetune.targets.engine.table_name import block_fp8_word
from moetune.targets.sharding import Sharding
from moetune.weights import BLOCK64_FP8, BLOCK_FP8

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.partial_shape import PartialShape

SMALLEST_BLOCK = 32  # the shortest step of an FP8 matrix instruction
_SPLITS_GROUPS = ("gptq", "awq", "moe_wna16")  # all of which can load through `moe_wna16`


class EngineSharding(Sharding):
    def rank_dtype(self, layer: "PartialShape", model: "Model | None") -> str | None:
        """An engine's split blocks are keyed by the checkpoint's format."""
        splits_groups = model and model.quant_method in _SPLITS_GROUPS
        if splits_groups and layer.dtype and group_size(layer.dtype):
            return _in_dividing_groups(layer.dtype, layer.ffn or 0, layer.hidden or 0)
        if layer.dtype != BLOCK64_FP8.name:
            return layer.dtype
        is_split = (layer.ffn or 0) % FP8_BLOCK and not (model and model.has_dtype(layer.dtype))
        return BLOCK_FP8.name if is_split else block_fp8_word(64)

    def fp8_block(self, shape: Shape) -> tuple[int, int] | None:
        """`scale_block`, for block FP8 alone."""
        return self.scale_block(shape) if shape.weights.activation_group else None

    def block_shape(self, shape: Shape) -> list[int] | None:
        """The engines' argument of that name."""
        if group := group_size(shape.dtype):
            return [0, group]
        block = self.fp8_block(shape)
        return list(block) if block else None

    def loads_scales(self, model: "Model", shape: Shape) -> bool:
        """Only the loader for `quant_method: fp8` splits blocks; compressed-tensors' refuses."""
        is_split = self.scale_block(shape) != shape.weights.scale_block
        return super().loads_scales(model, shape) or (
            is_split and model.quant_method in ("", "fp8")
        )


def _in_dividing_groups(dtype: str, ffn: int, hidden: int) -> str:
    """The loader halves the groups, and repeats their scales, until they divide both widths."""
    split: str | None = dtype
    while split and (group := group_size(split)) and (ffn % group or hidden % group):
        split = in_halved_groups(split)
    return split or dtype
