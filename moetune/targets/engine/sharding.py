"""What both engines do with FP8 blocks that a rank's share cuts through."""

from typing import TYPE_CHECKING

from moetune.spec import FP8_BLOCK, Shape
from moetune.targets.engine.table_name import block_fp8_word, engine_word
from moetune.targets.sharding import Sharding
from moetune.weights import BLOCK64_FP8, BLOCK_FP8

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.partial_shape import PartialShape

SMALLEST_BLOCK = 32  # the shortest step of an FP8 matrix instruction


class EngineSharding(Sharding):
    def rank_dtype(self, layer: "PartialShape", model: "Model | None") -> str | None:
        """An engine's split blocks are keyed by the checkpoint's format."""
        if layer.dtype != BLOCK64_FP8.name:
            return layer.dtype and engine_word(layer.dtype)
        is_split = (layer.ffn or 0) % FP8_BLOCK and not (model and model.has_dtype(layer.dtype))
        return BLOCK_FP8.name if is_split else block_fp8_word(64)

    def loads_scales(self, model: "Model", shape: Shape) -> bool:
        """Only the loader for `quant_method: fp8` splits blocks; compressed-tensors' refuses."""
        is_split = self.scale_block(shape) != shape.weights.scale_block
        return super().loads_scales(model, shape) or (
            is_split and model.quant_method in ("", "fp8")
        )
