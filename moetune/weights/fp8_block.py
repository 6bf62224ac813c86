"""FP8 (e4m3) weights with an fp32 scale for each square block, as DeepSeek-V3 has them."""

from typing import TYPE_CHECKING

from moetune.weights.base import Quantization, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

FP8_BLOCK = 128
FP8_LARGEST = 448.0
# Rounding the activations to FP8 puts a correct layer's worst row up to 0.07 off. A kernel that
# reads wrong scales is over 0.5 off.
FP8_TOLERANCE = 0.15


class BlockFp8(WeightFormat):
    bits = 8
    storage_dtype = "float8_e4m3fn"
    token_dtype = "bfloat16"
    tolerance = FP8_TOLERANCE

    def __init__(self, name: str, side: int) -> None:
        self.name, self._side = name, side
        self.scale_block, self.activation_group = (side, side), side

    def announced_by(self, quantization: Quantization) -> bool:
        return (
            quantization.number == "fp8"
            and quantization.block == self.scale_block
            and not quantization.weights_only
        )

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        import torch

        side, (rows, columns) = self._side, weights.shape[-2:]
        padding = (0, -columns % side, 0, -rows % side)
        padded = torch.nn.functional.pad(weights.float(), padding)
        blocks = padded.unflatten(-1, (-1, side)).unflatten(-3, (-1, side))
        scales = blocks.abs().amax((-3, -1), keepdim=True).clamp_min(1e-10) / FP8_LARGEST
        values = (blocks / scales).view_as(padded)[..., :rows, :columns]
        return values.to(torch.float8_e4m3fn).contiguous(), scales.squeeze((-3, -1))

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        side, (rows, columns) = self._side, values.shape[-2:]
        spread = scales.repeat_interleave(side, -2).repeat_interleave(side, -1)
        return values.float() * spread[..., :rows, :columns]


BLOCK_FP8 = BlockFp8("fp8_block", FP8_BLOCK)
# Where tensor parallelism cuts through the checkpoint's blocks, engines repeat their scales.
BLOCK64_FP8 = BlockFp8("fp8_block64", 64)
