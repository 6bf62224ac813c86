"""FP8 (e4m3) weights whose scale does not change along a row, so it is applied after the product.

Activations get one scale for each token, found as the layer runs.
"""

from typing import TYPE_CHECKING

from moetune.weights.base import Quantization, WeightFormat
from moetune.weights.fp8_block import FP8_LARGEST, FP8_TOLERANCE

if TYPE_CHECKING:
    from torch import Tensor


class RowFp8(WeightFormat):
    bits = 8
    storage_dtype = "float8_e4m3fn"
    token_dtype = "bfloat16"
    tolerance = FP8_TOLERANCE
    scales_rows = True

    def __init__(self, name: str, per_channel: bool) -> None:
        self.name, self._per_channel = name, per_channel

    def announced_by(self, quantization: Quantization) -> bool:
        return (
            quantization.number == "fp8"
            and quantization.block is None
            and quantization.per_channel == self._per_channel
            and not quantization.weights_only
        )

    def sharing_a_scale(self, rows: int, columns: int) -> tuple[int, int]:
        return 1 if self._per_channel else rows, columns

    def scale_shape(self, experts: int, rows: int, columns: int) -> tuple[int, ...]:
        return (experts, rows) if self._per_channel else (experts,)

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        import torch

        shared = -1 if self._per_channel else (-2, -1)
        scales = weights.float().abs().amax(shared).clamp_min(1e-10) / FP8_LARGEST
        return (weights.float() / self._spread(scales)).to(torch.float8_e4m3fn), scales

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        return values.float() * self._spread(scales)

    def _spread(self, scales: "Tensor") -> "Tensor":
        return scales[..., None] if self._per_channel else scales[..., None, None]


CHANNEL_FP8 = RowFp8("fp8_channel", per_channel=True)
TENSOR_FP8 = RowFp8("fp8_tensor", per_channel=False)
