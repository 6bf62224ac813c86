"""The key under which a best config is stored."""

from typing import NamedTuple

from moetune.spec.devices import device_id
from moetune.spec.shape import Shape


class Key(NamedTuple):
    """What a best config is for: (device, E, T, H, F) and the qualifiers.

    An engine's table names neither H nor top-k, so its imported rows hold None there. They may
    carry a dtype that is no weight format of ours, and use `variant` for whatever else tells the
    engine's files apart. The fields and their order are hashed into every database: a new kind of
    problem is a new value of a qualifier, never a new field.
    """

    device: str
    experts: int
    tokens: int
    hidden: int | None
    ffn: int
    top_k: int | None
    dtype: str = "bf16"
    activation: str = "silu"
    target: str = "native"
    op: str = "experts"
    routing: str = "uniform"
    variant: str = ""

    @classmethod
    def of(
        cls,
        device: str,
        shape: Shape,
        tokens: int,
        target: str = "native",
        routing: str = "uniform",
    ) -> "Key":
        return cls(
            device, shape.experts, tokens, shape.hidden, shape.ffn, shape.top_k, shape.dtype,
            shape.activation, target, shape.op, routing, shape.variant,
        )  # fmt: skip

    @property
    def identity(self) -> "Key":
        """Equal for keys that differ only in how the device is spelled."""
        return Key(device_id(self.device), *self[1:])

    @property
    def layer(self) -> "Key":
        """Equal for keys that differ only in that spelling and in their token count."""
        return self.identity._replace(tokens=0)

    @property
    def shape(self) -> Shape | None:
        """`ops.find_shape` of this key, for programs that hold only the key."""
        from moetune.ops import find_shape

        return find_shape(self)
