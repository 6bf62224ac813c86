"""8-bit integers, with a scale for each row or for each group along a row.

Only the engines' kernels run these.
"""

from typing import TYPE_CHECKING

from moetune.weights.base import Quantization, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST = 127
_SYMMETRIC_ZERO = 128
_WIDENED_TOLERANCE = 2e-2  # widening rounds each weight once more than bf16's layer does
# One scale for all of a token's values leaves few steps for the small ones after the gate.
_ROUNDED_TOLERANCE = 0.25


def _steps_and_scales(groups: "Tensor") -> "tuple[Tensor, Tensor]":
    """With a scale for each run along the last axis, in the weights' own type."""
    scales = (groups.abs().amax(-1) / _LARGEST).clamp_min(1e-7)
    return (groups.float() / scales[..., None]).round().clamp(-_LARGEST, _LARGEST), scales


class RowInt8(WeightFormat):
    """Activations become int8 too, with a scale for each token, unless it is `weights_only`."""

    bits = 8
    storage_dtype = "int8"
    token_dtype = "bfloat16"
    scales_rows = True

    def __init__(self, name: str, weights_only: bool) -> None:
        self.name, self._weights_only = name, weights_only
        self.tolerance = _WIDENED_TOLERANCE if weights_only else _ROUNDED_TOLERANCE
        self.fp8_activations = not weights_only  # int8 ones are as wide, and multiply as fast

    @property
    def operand_bits(self) -> int:
        return 16 if self._weights_only else 8

    def announced_by(self, quantization: Quantization) -> bool:
        if self._weights_only:  # other tools' weights of this kind go to the kernel for groups
            return quantization.method == "experts_int8"
        return (
            quantization.number == "int8"
            and quantization.block is None
            and quantization.per_channel
            and not quantization.weights_only
        )

    def sharing_a_scale(self, rows: int, columns: int) -> tuple[int, int]:
        return 1, columns

    def scale_shape(self, experts: int, rows: int, columns: int) -> tuple[int, ...]:
        return experts, rows

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        steps, scales = _steps_and_scales(weights.float())
        return steps.char(), scales

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        return values.float() * scales[..., None]


class GroupInt8(WeightFormat):
    """As in 8-bit GPTQ and compressed-tensors: (code - 128) x scale, with 16-bit activations."""

    bits = 8
    storage_dtype = "uint8"
    token_dtype = "bfloat16"
    scale_dtypes = ("bfloat16", "float16", "float32")
    code = "int8"
    tolerance = _WIDENED_TOLERANCE

    def __init__(self, group: int) -> None:
        self.name, self._group, self.scale_block = f"int8_g{group}", group, (1, group)

    def announced_by(self, quantization: Quantization) -> bool:
        return (
            quantization.number == "int8"
            and quantization.block == self.scale_block
            and quantization.weights_only
        )

    def quantize(self, weights: "Tensor") -> "tuple[Tensor, Tensor]":
        steps, scales = _steps_and_scales(weights.unflatten(-1, (-1, self._group)))
        return (steps.flatten(-2) + _SYMMETRIC_ZERO).byte(), scales

    def dequantize(self, values: "Tensor", scales: "Tensor | None") -> "Tensor":
        assert scales is not None
        steps = values.reshape(*scales.shape, self._group).float() - _SYMMETRIC_ZERO
        return (steps * scales[..., None]).flatten(-2)


CHANNEL_INT8 = RowInt8("int8_channel", weights_only=False)
CHANNEL_INT8_A16 = RowInt8("int8_channel_a16", weights_only=True)
GROUP_INT8 = tuple(map(GroupInt8, (32, 64, 128)))
INT8 = (CHANNEL_INT8, CHANNEL_INT8_A16, *GROUP_INT8)
