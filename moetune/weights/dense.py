"""Weights that are plain floats, of the same type as the tokens."""

from typing import TYPE_CHECKING

from moetune.weights.base import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor


class Dense(WeightFormat):
    def __init__(self, name: str, aliases: tuple[str, ...], bits: int, tolerance: float) -> None:
        """The first alias is torch's name for the type."""
        self.name, self.aliases, self.bits, self.tolerance = name, aliases, bits, tolerance
        self.storage_dtype = self.token_dtype = aliases[0]

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, None]":
        import torch

        return weights.to(getattr(torch, self.storage_dtype)), None

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        return values.float()


# Each tolerance is about three times the error of a correct layer.
BF16 = Dense("bf16", ("bfloat16",), 16, 1.5e-2)
FP16 = Dense("fp16", ("float16", "half"), 16, 3e-3)
SIXTEEN_BIT = (BF16, FP16)
# The kernels run it, but it is never tuned, so it is not registered.
FP32 = Dense("fp32", ("float32",), 32, 1e-4)
