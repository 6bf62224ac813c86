"""One rank's layer while it is being put together from flags, a warning and a model."""

from dataclasses import dataclass, replace

from moetune.errors import InputError
from moetune.models.dtype import DEFAULT_DTYPE, format_meant
from moetune.spec import Shape, rank_share

SIZE_FLAGS = {"experts": "--experts", "top_k": "--top-k", "hidden": "--hidden", "ffn": "--ffn"}


@dataclass(frozen=True, slots=True)
class PartialShape:
    """What is known of one rank's layer; None where nothing is."""

    experts: int | None = None
    top_k: int | None = None
    hidden: int | None = None
    ffn: int | None = None
    dtype: str | None = None  # a weight format, or the engines' word for one that moetune lacks
    activation: str | None = None
    notes: tuple[str, ...] = ()  # what the user should know of how it was derived
    ep_size: int | None = None  # among how many ranks the routes are shared
    ranks: int | None = None  # how many run this layer, if others run one with another E
    refusal: str | None = None  # why it cannot be tuned, if its model's quantisation is unsupported

    @property
    def missing(self) -> list[str]:
        return [name for name in SIZE_FLAGS if getattr(self, name) is None]

    def noting(self, *notes: str) -> "PartialShape":
        return replace(self, notes=(*self.notes, *notes))

    def as_keyed(self) -> "PartialShape":
        """With the top-k and the EP size under which an expert-parallel rank is stored."""
        if not (self.experts and self.top_k and self.ep_size and self.ep_size > 1):
            return self
        top_k, ep_size = rank_share(self.experts, self.top_k, self.ep_size)
        if top_k == self.top_k:
            return self
        return replace(self, top_k=top_k, ep_size=ep_size).noting(
            f"top-k is {self.top_k}, but a token meets at most this rank's {top_k} experts;"
            f" top-{top_k} with --ep {ep_size} is the same load"
        )

    def sizes(self) -> Shape:
        """The layer in the default dtype, whatever its own is."""
        if self.experts is None or self.top_k is None or self.hidden is None or self.ffn is None:
            flags = ", ".join(SIZE_FLAGS[name] for name in self.missing)
            raise InputError(f"the shape is incomplete: give {flags}, or --model")
        activation = self.activation or "silu"
        shape = Shape(self.experts, self.top_k, self.hidden, self.ffn, DEFAULT_DTYPE, activation)
        return shape.in_variant(self.ep_size or 1)

    def complete(self) -> Shape:
        if self.refusal:
            raise InputError(self.refusal)
        return replace(self.sizes(), dtype=format_meant(self.dtype or DEFAULT_DTYPE))
