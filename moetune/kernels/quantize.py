"""FP8 on the host: which format a call has, and quantising its activations."""

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.jit.rows import quantize_rows, quantize_whole_rows
from moetune.kernels.launcher import launch
from moetune.spec import Device
from moetune.spec.sizes import cdiv, power_of_two
from moetune.weights import BLOCK64_FP8, WeightFormat

FP8 = torch.float8_e4m3fn
_GROUPS_PER_PROGRAM = 16
_ROW_BLOCK = 2048


def format_of(weights: Tensor, scales: Tensor | None) -> WeightFormat:
    """For the ops that are not told the format: the weights' type and number of scales say it."""
    if weights.dtype == FP8 and isinstance(scales, Tensor):
        narrow = BLOCK64_FP8.scale_shape(*weights.shape)
        if scales.shape == narrow:
            return BLOCK64_FP8
    return checks.FORMATS[weights.dtype]


def new_quantized(rows: int, width: int, form: WeightFormat, like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for FP8 activations and their scales."""
    groups = width // (form.activation_group or width)
    values = like.new_empty((rows, width), dtype=FP8)
    return values, like.new_empty((rows, groups), dtype=torch.float32)


def quantize(x: Tensor, form: WeightFormat, device: Device) -> tuple[Tensor, Tensor]:
    """[rows, K] as FP8 values, and a scale for each group of columns, or for each row."""
    rows, width = x.shape
    values, scales = new_quantized(rows, width, form, x)
    if form.scales_rows:
        block = min(power_of_two(width), _ROW_BLOCK)
        launch(
            quantize_whole_rows, rows, x, x.stride(0), values, scales, K=width, BLOCK=block,
            # With fewer warps to a short row, more rows are in flight.
            num_warps=4 if block == _ROW_BLOCK else 2, **checks.dependent_launch(device),
        )  # fmt: skip
        return values, scales
    launch(
        quantize_rows,
        cdiv(scales.numel(), _GROUPS_PER_PROGRAM),
        x,
        x.stride(0),
        scales.numel(),
        values,
        scales,
        PER_ROW=scales.shape[1],
        GROUPS=_GROUPS_PER_PROGRAM,
        SIDE=form.activation_group,
        **checks.dependent_launch(device),
    )
    return values, scales
