"""What the measuring worker needs from a target's kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from moetune.spec import Config, Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LayerInputs:
    """One call of the expert layer. No target may change these tensors."""

    hidden: "Tensor"  # [T, H]; bf16 for block FP8
    w_up: "Tensor"  # [E, 2F, H] gate first, or [E, F, H] if not gated
    w_down: "Tensor"  # [E, H, F]
    topk_weights: "Tensor"  # [T, top_k] fp32
    topk_ids: "Tensor"  # [T, top_k] int32
    w_up_scale: "Tensor | None" = None  # block FP8: fp32, one per 128 x 128 weights
    w_down_scale: "Tensor | None" = None


@dataclass(frozen=True)
class GemmInputs:
    """One call of grouped_mm, which only the native target has."""

    a: "Tensor"  # [rows, K]
    b: "Tensor"  # [G, K, N], stored in the shape's layout
    offs: "Tensor"  # [G] int32, each group's end row


class Target(Protocol):
    """A module in this package. Importing it loads torch and the kernel, but must not start CUDA.

    The import raises InputError if the engine is missing or of an unsupported version.
    """

    def kernel_revision(self) -> str:
        """Changes when the kernel does, and not when it is reformatted."""

    def check_shape(self, shape: Shape) -> None:
        """Raise InputError, naming the cause, if this kernel cannot run the layer."""

    def default_config(self, shape: Shape, tokens: int) -> Config:
        """What the kernel would use on the current GPU with no table of ours."""

    def bind(self, shape: Shape, inputs: LayerInputs, config: Config) -> Callable[[], "Tensor"]:
        """A call that runs the whole layer and returns [T, H]. It captures into a CUDA graph."""
