"""The layer that moetune's own kernels get from a server."""

from typing import TYPE_CHECKING

from moetune.targets.sharding import Sharding
from moetune.weights import BLOCK64_FP8, BLOCK_FP8

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.partial_shape import PartialShape


class NativeSharding(Sharding):
    def rank_dtype(self, layer: "PartialShape", model: "Model | None") -> str | None:
        """Where a rank's share ends in the middle of a block, the scales are repeated."""
        ends_mid_block = layer.ffn is not None and layer.ffn % 128 == 64
        return BLOCK64_FP8.name if layer.dtype == BLOCK_FP8.name and ends_mid_block else layer.dtype


SHARDING = NativeSharding()
