"""How vLLM spreads an expert layer over ranks."""

import math
from typing import TYPE_CHECKING

from moetune.errors import InputError
from moetune.spec import Shape
from moetune.targets.engine.sharding import SMALLEST_BLOCK, EngineSharding

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.deployment import Deployment, Split

_KIMI_K3_WIDTH = 256


class VllmSharding(EngineSharding):
    def split(self, deployment: "Deployment") -> "Split":
        if deployment.moe_dp > 1:
            raise InputError("vLLM has no --moe-dp-size")
        split = super().split(deployment)
        if split.ep > 1 and split.tp > 1:
            raise InputError(
                f"vLLM spreads experts over all {split.ep * split.tp} ranks or none, so it cannot"
                f" run --ep {split.ep}"
            )
        return split

    def rank_width(self, model: "Model", split: "Split") -> int:
        if split.tp > 1 and model.is_family("kimik3"):  # its class pads narrow shares
            least = model.size("min_moe_intermediate_per_partition") or _KIMI_K3_WIDTH
            if model.ffn // split.tp < least:
                return least
        return super().rank_width(model, split)

    def scale_block(self, shape: Shape) -> tuple[int, int] | None:
        """vLLM splits the checkpoint's blocks if they do not divide a rank's share of an expert."""
        block = shape.weights.scale_block
        if block is None or shape.ffn % block[0] == 0:
            return block
        side = math.gcd(*block, shape.ffn, shape.hidden)
        return (side, side) if side >= SMALLEST_BLOCK else block


SHARDING = VllmSharding()
