"""4-bit floats (e2m1): MXFP4, whose scales are powers of two, and NVFP4, whose scales are FP8."""

from itertools import pairwise
from typing import TYPE_CHECKING

from moetune.weights.base import Quantization
from moetune.weights.four_bit import FourBit, pack_nibbles, unpack_nibbles
from moetune.weights.fp8_block import FP8_LARGEST

if TYPE_CHECKING:
    from torch import Tensor

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7
_SIGN = 8
_E8M0_BIAS = 127
_FP8_SMALLEST = 2**-9


class _Fp4(FourBit):
    def announced_by(self, quantization: Quantization) -> bool:
        """A checkpoint that also quantises its activations runs here with 16-bit ones."""
        return quantization.number == self.name

    def _needed_scales(self, weights: "Tensor") -> "Tensor":
        return self._grouped(weights.float()).abs().amax(-1) / _MAGNITUDES[-1]

    def _encode(self, weights: "Tensor", factors: "Tensor") -> "Tensor":
        import torch

        scaled = (self._grouped(weights.float()) / factors[..., None]).flatten(-2)
        midpoints = scaled.new_tensor([(low + high) / 2 for low, high in pairwise(_MAGNITUDES)])
        codes = torch.bucketize(scaled.abs(), midpoints, out_int32=True)
        return pack_nibbles(codes + _SIGN * (scaled < 0))

    def _decode(self, values: "Tensor", factors: "Tensor") -> "Tensor":
        numbers = factors.new_tensor([*_MAGNITUDES, *(-size for size in _MAGNITUDES)])
        groups = self._grouped(numbers[unpack_nibbles(values).int()])
        return (groups * factors[..., None]).flatten(-2)


class Mxfp4(_Fp4):
    code = "mxfp4"
    scale_dtypes = ("uint8", "float8_e8m0fnu")

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        exponents = self._needed_scales(weights).log2().ceil().clamp(1 - _E8M0_BIAS, _E8M0_BIAS)
        return self._encode(weights, exponents.exp2()), (exponents + _E8M0_BIAS).byte()

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        return self._decode(values, (scales.view(values.dtype).float() - _E8M0_BIAS).exp2())


class Nvfp4(_Fp4):
    """A checkpoint also has a global scale for each matrix. Here that is 1."""

    code = "nvfp4"
    scale_dtypes = ("float8_e4m3fn",)
    takes_global_scale = True

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        import torch

        needed = self._needed_scales(weights).clamp(_FP8_SMALLEST, FP8_LARGEST)
        scales = needed.to(torch.float8_e4m3fn)
        return self._encode(weights, scales.float()), scales

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        return self._decode(values, scales.float())


MXFP4 = Mxfp4("mxfp4", 32)
NVFP4 = Nvfp4("nvfp4", 16)
