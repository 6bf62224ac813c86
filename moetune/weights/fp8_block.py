"""FP8 (e4m3) weights with an fp32 scale for each block of 128 x 128, as DeepSeek-V3 has them."""

from typing import TYPE_CHECKING

from moetune.weights.base import Quantization, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

FP8_BLOCK = 128
FP8_LARGEST = 448.0


class BlockFp8(WeightFormat):
    name = "fp8_block"
    bits = 8
    storage_dtype = "float8_e4m3fn"
    token_dtype = "bfloat16"
    scale_block = (FP8_BLOCK, FP8_BLOCK)
    activation_group = FP8_BLOCK
    # Twice the error of a correct layer, which comes from rounding the activations to FP8.
    tolerance = 0.1

    def announced_by(self, quantization: Quantization) -> bool:
        return (
            quantization.number == "fp8"
            and quantization.block == self.scale_block
            and not quantization.weights_only
        )

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        import torch

        rows, columns = weights.shape[-2:]
        padding = (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK)
        padded = torch.nn.functional.pad(weights.float(), padding)
        blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
        scales = blocks.abs().amax((-3, -1), keepdim=True).clamp_min(1e-10) / FP8_LARGEST
        values = (blocks / scales).view_as(padded)[..., :rows, :columns]
        return values.to(torch.float8_e4m3fn).contiguous(), scales.squeeze((-3, -1))

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        rows, columns = values.shape[-2:]
        spread = scales.repeat_interleave(FP8_BLOCK, -2).repeat_interleave(FP8_BLOCK, -1)
        return values.float() * spread[..., :rows, :columns]


BLOCK_FP8 = BlockFp8()
