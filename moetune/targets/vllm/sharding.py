"""How vLLM spreads an expert layer over ranks."""

import math
from typing import TYPE_CHECKING

from moetune.errors import InputError
from moetune.spec import Shape
from moetune.targets.sharding import Sharding

if TYPE_CHECKING:
    from moetune.models.shard import Deployment

REFINED_BLOCKS = ((64, 64), (32, 32))


class VllmSharding(Sharding):
    def check_split(self, deployment: "Deployment") -> None:
        tp, ep = deployment.tp, deployment.ep
        if 1 < ep < tp:
            raise InputError(
                f"vLLM spreads experts over all ranks or none, so it cannot run --tp {tp} --ep {ep}"
            )

    def scale_block(self, shape: Shape) -> tuple[int, int] | None:
        """vLLM splits the checkpoint's blocks if they do not divide a rank's share of an expert."""
        block = shape.weights.scale_block
        if block is None or shape.ffn % block[0] == 0:
            return block
        side = math.gcd(*block, shape.ffn, shape.hidden)
        return (side, side) if (side, side) in REFINED_BLOCKS else block


SHARDING = VllmSharding()
