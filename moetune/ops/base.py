"""What moetune must know of a computation in order to tune it, whoever's kernel runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from moetune.spec import DEFAULT_TOKENS, Device, Key, Shape
from moetune.spec.floor import floor_us

if TYPE_CHECKING:
    from torch import Tensor

Inputs = TypeVar("Inputs")  # a dataclass of the tensors of one call


class Draws(Protocol):
    """Seeded random tensors on the GPU that is measured."""

    def normal(self, *size: int, std: float = 1.0) -> "Tensor":
        """In the type of the tokens."""

    def expert_ids(self, tokens: int) -> "Tensor":
        """int32 [tokens, top_k], by the run's routing profile. -1 is no expert of this rank."""

    def group_ends(self, rows: int) -> "Tensor":
        """int32 [groups]: each group's end row, by the run's routing profile."""


class Op(ABC, Generic[Inputs]):
    """Importing an op must not import torch: the service and the store use ops too."""

    name: str  # the `op` of keys and commands
    variants: tuple[str, ...]  # the values of a key's `variant`, the default first
    # If not, a query that names no variant may be answered from any: they compute the same.
    variants_change_results: bool
    default_tokens: tuple[int, ...] = DEFAULT_TOKENS  # what a run tunes unless it is told
    # What its users call the sizes of a key, in the order in which they write them.
    size_names: Mapping[str, str] = MappingProxyType(
        {"experts": "E", "top_k": "top-k", "hidden": "H", "ffn": "F"}
    )

    @abstractmethod
    def shape(self, key: Key) -> Shape:
        """The problem that a key names. Raises InputError, with the cause, if it names none."""

    @abstractmethod
    def assumed_top_k(self, experts: int) -> int:
        """The top-k of a query that gives none."""

    @abstractmethod
    def active_experts(self, shape: Shape, tokens: int) -> float:
        """How many experts are expected to get a row under uniform routing."""

    @abstractmethod
    def row_tiles(self, shape: Shape, tokens: int, block_m: float) -> float:
        """How many tiles of `block_m` rows are expected under uniform routing."""

    @abstractmethod
    def draw_weights(self, shape: Shape, draws: Draws) -> Any:
        """The tensors that calls of every token count can share."""

    @abstractmethod
    def draw_inputs(self, shape: Shape, tokens: int, weights: Any, draws: Draws) -> Inputs: ...

    @abstractmethod
    def reference(self, shape: Shape, inputs: Inputs) -> "Tensor":
        """The right answer, in fp32, from plain torch."""

    @abstractmethod
    def load(self, shape: Shape, inputs: Inputs) -> tuple[int, int]:
        """How many tokens this call really serves, and how many experts it reads."""

    def flops(self, shape: Shape, tokens: int) -> int:
        return 2 * tokens * shape.top_k * shape.expert_weights // shape.ep_size

    def moved_bytes(self, shape: Shape, tokens: int, active_experts: float) -> float:
        """The active experts' weights, and the 16-bit input and output, each moved once."""
        expert_bytes = shape.expert_weights * shape.weights.itemsize
        return active_experts * expert_bytes + 2 * tokens * (shape.hidden + shape.out_width)

    def floor_us(
        self, shape: Shape, tokens: int, device: Device, active_experts: float | None = None
    ) -> float | None:
        """At the device's peak rates, if known. Routing is uniform unless told otherwise."""
        if device.tflops is None or device.bandwidth_gbs is None:
            return None
        if active_experts is None:
            active_experts = self.active_experts(shape, tokens)
        return floor_us(
            self.flops(shape, tokens),
            self.moved_bytes(shape, tokens, active_experts),
            device.tflops * shape.weights.flops_multiple,
            device.bandwidth_gbs,
        )
