"""How a target's users spread a model's expert layer over ranks."""

from typing import TYPE_CHECKING

from moetune.errors import InputError
from moetune.spec import Shape

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.deployment import Deployment, Split
    from moetune.models.partial_shape import PartialShape


class Sharding:
    """The plain rules. A target overrides those from which its server departs."""

    def split(self, deployment: "Deployment") -> "Split":
        """Raises InputError if the server has no such mode of parallelism.

        Data-parallel ranks have attention layers of their own, but share one expert layer.
        """
        ranks = divide(deployment.tp, deployment.moe_dp, "--tp")
        return deployment.split_over(ranks * deployment.dp)

    def rank_experts(self, experts: int, split: "Split") -> dict[int, int]:
        """Each number of routed experts that a rank may hold, and how many ranks do."""
        fewest, spare = divmod(experts, split.ep)
        if not fewest:
            raise InputError(f"--ep {split.ep} is above the expert count, {experts}")
        groups = {fewest + 1: spare, fewest: split.ep - spare}
        return {count: number * split.tp for count, number in groups.items() if number}

    def rank_width(self, model: "Model", split: "Split") -> int:
        return divide(model.ffn, split.tp, "the expert width")

    def padded(self, layer: "PartialShape", model: "Model") -> "PartialShape":
        """A rank's layer, once the server has widened it to suit its format."""
        return layer

    def rank_dtype(self, layer: "PartialShape", model: "Model | None") -> str | None:
        """The layer's format once a rank has loaded its share."""
        return layer.dtype

    def fused_shared_experts(self, model: "Model", deployment: "Deployment") -> int:
        """How many shared experts the server runs as routed ones, unless it is told otherwise."""
        return 0

    def notes(self, model: "Model", deployment: "Deployment", fused: int) -> list[str]:
        """What was assumed of the server, and the flag that changes it."""
        if not fused:
            return []
        return [
            f"E and top-k include {fused} fused shared expert; give --disable-shared-experts-fusion"
            " if the server runs without that"
        ]

    def scale_block(self, shape: Shape) -> tuple[int, int] | None:
        """The rows and columns of the up weights that share a scale on a rank."""
        return shape.weights.scale_block

    def loads_scales(self, model: "Model", shape: Shape) -> bool:
        """Whether a rank can load its share of this checkpoint's blocks of scales."""
        return shape.ffn % max(shape.weights.scale_block or (1,)) == 0


def divide(size: int, parts: int, what: str) -> int:
    if size % parts:
        raise InputError(f"{what}, {size}, does not divide by {parts}, as this target needs")
    return size // parts
