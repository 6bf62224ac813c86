"""What one GEMM's weights come with besides their values, checked against their format."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.weights import WeightFormat


class Extras(NamedTuple):
    """All that a projection may have beside its values and the format's own scales."""

    zero: Tensor | None = None  # int4: a zero point beside each scale
    factor: Tensor | None = None  # fp32 [E], [E, 2] or [E, N]: on whole rows, after the product
    bias: Tensor | None = None  # [E, N]
    interleaved: bool = False  # gate and up rows alternate

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of the kernels' arguments."""
        return self.zero, self.factor, self.bias

    @property
    def factors(self) -> int:
        """How many an expert has."""
        return 0 if self.factor is None else self.factor.numel() // len(self.factor)

    def constants(self, weights: WeightFormat) -> dict[str, int | str]:
        """How a kernel is to read the weights, their scales and these."""
        return {
            "CODE": weights.code,
            "GROUP": weights.scale_block[1] if weights.code and weights.scale_block else 0,
            "FACTORS": self.factors,
        }


NO_EXTRAS = Extras()


def checked_projection(
    name: str, values: Tensor, scales: Tensor | None, extras: Extras, weights: WeightFormat
) -> tuple[Tensor | None, Extras]:
    """The scales that go inside the sum over K, and the extras, as the kernels take them.

    `name` begins the names of the caller's arguments, such as `w_down` in `w_down_scale`.
    """
    scales = _checked_scales(f"{name}_scale", scales, values, weights)
    if extras is not NO_EXTRAS:
        extras = _checked_extras(name, values, extras, weights)
    if weights.scales_rows:
        return None, extras._replace(factor=scales)
    return scales, extras


def _checked_scales(
    name: str, scales: Tensor | None, values: Tensor, weights: WeightFormat
) -> Tensor | None:
    if not weights.scaled:
        if scales is not None:
            raise InputError(f"{name} is for FP8 weights or 4-bit ones, not for {values.dtype}")
        return None
    if scales is None:
        raise InputError(f"{'FP8' if weights.fp8_activations else '4-bit'} weights need {name}")
    experts, rows, columns = values.shape
    columns *= weights.per_element
    block_rows, block_columns = weights.scale_block or (1, 1)
    if rows % block_rows or columns % block_columns:
        raise InputError(
            f"{weights.name} needs sizes that {block_columns} divides, not {rows} x {columns}"
        )
    shape = weights.scale_shape(experts, rows, columns) or ()
    if weights.scales_rows:
        _check_factor(name, scales, values, shape)
        return scales.contiguous()
    checks.check_tensor(name, scales, shape, _scale_dtypes(weights), values)
    # The kernels decode a scale of one byte themselves.
    return (scales.view(torch.uint8) if scales.element_size() == 1 else scales).contiguous()


@cache
def _scale_dtypes(weights: WeightFormat) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, dtype) for dtype in weights.scale_dtypes)


def _check_factor(name: str, factor: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
    """Where a matrix has one scale, checkpoints still give its gate and up halves one each."""
    experts, rows, _ = values.shape
    has_halves = shape == (experts,) and getattr(factor, "ndim", 1) == 2 and rows % 2 == 0
    wanted = (experts, 2) if has_halves else shape
    checks.check_tensor(name, factor, wanted, (torch.float32,), values)


def _checked_extras(name: str, values: Tensor, extras: Extras, weights: WeightFormat) -> Extras:
    experts, rows, columns = values.shape
    zero, factor, bias, interleaved = extras
    if zero is not None:
        if not weights.takes_zeros:
            raise InputError(f"{name}_zero is for int4, and {weights.name} has no zero points")
        shape = weights.scale_shape(experts, rows, columns * weights.per_element) or ()
        checks.check_tensor(f"{name}_zero", zero, shape, (torch.uint8,), values)
        zero = zero.contiguous()
    if factor is not None:
        if not weights.takes_global_scale:
            raise InputError(f"{name}_global_scale is for nvfp4, and {weights.name} has none")
        _check_factor(f"{name}_global_scale", factor, values, (experts,))
        factor = factor.contiguous()
    if bias is not None:
        checks.check_tensor(f"{name}_bias", bias, (experts, rows), checks.FLOATS, values)
        bias = bias.contiguous()
    if interleaved and weights.scaled:
        raise InputError(f"{weights.name} weights must have their gate rows first, not interleaved")
    return Extras(zero, factor, bias, interleaved)
