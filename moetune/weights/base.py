"""What moetune must know of a way to store expert weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says of its experts, whichever tool wrote it."""

    method: str  # the config's own word, such as "fp8", "gptq" or "compressed-tensors"
    number: str = ""  # the type of one weight, such as "fp8" or "int4"; empty if it is not said
    block: tuple[int, int] | None = None  # the rows and columns that share a scale
    weights_only: bool = False  # the activations stay in 16 bits
    per_channel: bool = False  # with no blocks: each row has a scale, not each matrix


class WeightFormat(ABC):
    """A subclass describes one format, and `register` makes it known.

    Importing a format must not import torch: the service and the store use formats too.
    """

    name: str  # the `dtype` of keys and commands
    aliases: tuple[str, ...] = ()
    bits: int  # of one weight
    storage_dtype: str  # torch's name for the type of the tensor that holds the weights
    token_dtype: str  # and for the type of the tokens with which the format is tuned
    scale_block: tuple[int, int] | None = None  # the rows and columns that share a scale
    scales_rows: bool = False  # instead of blocks: whole rows do, of weights and FP8 activations
    scale_dtypes: tuple[str, ...] = ("float32",)  # torch's names for the types of the scales
    activation_group: int | None = None  # if activations become FP8 in groups: a group's columns
    code: str = ""  # if the kernels unpack and widen the weights: how, in jit/packed.py
    takes_zeros: bool = False  # whether a checkpoint may have a zero point beside each scale
    takes_global_scale: bool = False  # or one more scale, for a whole matrix
    tolerance: float  # the largest `output_error` of a layer that counts as right

    @property
    def itemsize(self) -> float:
        """The bytes of one weight. For sizes only: formats of one width have little in common."""
        return self.bits / 8

    # Every call of the layer reads these three, some of them several times.
    @cached_property
    def scaled(self) -> bool:
        """Whether the weights come with a tensor of scales."""
        return self.scale_block is not None or self.scales_rows

    @cached_property
    def per_element(self) -> int:
        """How many weights one element of their tensor holds."""
        return 8 // self.bits if self.code else 1

    @cached_property
    def fp8_activations(self) -> bool:
        return self.activation_group is not None or self.scales_rows

    @property
    def operand_bits(self) -> int:
        """Of an activation, and of a weight as a matrix instruction takes it."""
        return 16 if self.code else self.bits

    def sharing_a_scale(self, rows: int, columns: int) -> tuple[int, int] | None:
        """How many rows and columns of such a matrix do."""
        return self.scale_block

    def scale_shape(self, experts: int, rows: int, columns: int) -> tuple[int, ...] | None:
        """Of the scales of such weights, if they have any."""
        if self.scale_block is None:
            return None
        return experts, -(-rows // self.scale_block[0]), -(-columns // self.scale_block[1])

    @property
    def flops_multiple(self) -> int:
        """The rate of its matrix instructions over that of the 16-bit ones."""
        return 2 if self.fp8_activations else 1

    def announced_by(self, quantization: Quantization) -> bool:
        """Whether a checkpoint with this quantisation has its experts in this format."""
        return False

    @abstractmethod
    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor | None]":
        """Floats [..., N, K] as the values and the scales that a checkpoint would hold."""

    @abstractmethod
    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        """The weights that these stand for, as fp32 [..., N, K]."""

    def __repr__(self) -> str:
        return f"<weight format {self.name}>"
