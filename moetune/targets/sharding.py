"""How a target's users spread a model's expert layer over ranks."""

from typing import TYPE_CHECKING

from moetune.spec import Shape

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.shard import Deployment


class Sharding:
    """The plain rules. A target overrides those from which its server departs."""

    def check_split(self, deployment: "Deployment") -> None:
        """Raise InputError if the server has no such mode of parallelism."""

    def fused_shared_experts(self, model: "Model", deployment: "Deployment") -> int:
        """How many shared experts the server runs as routed ones, unless it is told otherwise."""
        return 0

    def scale_block(self, shape: Shape) -> tuple[int, int] | None:
        """The rows and columns that share a scale once a rank has loaded its share."""
        return shape.weights.scale_block
