"""4-bit integers in groups, as in GPTQ, AWQ and compressed-tensors: (code - zero) x scale."""

from typing import TYPE_CHECKING

from moetune.weights.base import Quantization
from moetune.weights.four_bit import FourBit, pack_nibbles, unpack_nibbles

if TYPE_CHECKING:
    from torch import Tensor

SYMMETRIC_ZERO = 8


class Int4(FourBit):
    code = "int4"
    scale_dtypes = ("bfloat16", "float16", "float32")
    takes_zeros = True

    def __init__(self, group: int) -> None:
        super().__init__(f"int4_g{group}", group)

    def announced_by(self, quantization: Quantization) -> bool:
        return (
            quantization.number == "int4"
            and quantization.block == self.scale_block
            and quantization.weights_only
        )

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        """Symmetric, with scales in the weights' own type."""
        groups = self._grouped(weights)
        scales = (groups.abs().amax(-1) / 7).clamp_min(1e-7)
        steps = (groups.float() / scales[..., None]).round().clamp(-8, 7)
        return pack_nibbles(steps.flatten(-2) + SYMMETRIC_ZERO), scales

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        steps = self._grouped(unpack_nibbles(values)).float() - SYMMETRIC_ZERO
        return (steps * scales[..., None]).flatten(-2)


INT4 = tuple(map(Int4, (32, 64, 128)))
