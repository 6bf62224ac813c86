"""Block FP8 on the host: which format a call has, and quantising its activations."""

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.jit.rows import quantize_rows
from moetune.kernels.launcher import launch
from moetune.spec import Device
from moetune.spec.sizes import cdiv
from moetune.weights import BLOCK64_FP8, WeightFormat

FP8 = torch.float8_e4m3fn
_GROUPS_PER_PROGRAM = 16


def format_of(weights: Tensor, scales: Tensor | None) -> WeightFormat:
    """The ops are not told the format: the weights' type and the number of scales say it."""
    if weights.dtype == FP8 and isinstance(scales, Tensor):
        narrow = BLOCK64_FP8.scale_shape(*weights.shape)
        if scales.shape == narrow:
            return BLOCK64_FP8
    return checks.FORMATS[weights.dtype]


def check_scales(
    name: str, scales: Tensor | None, weights: Tensor, form: WeightFormat, device: Device
) -> Tensor | None:
    """The scales, contiguous, if the format has any."""
    if form.scale_block is None:
        if scales is not None:
            raise InputError(f"{name} is for FP8 weights, and these are {weights.dtype}")
        return None
    if scales is None:
        raise InputError(f"FP8 weights need {name}")
    if device.capability < 89 and device is not checks.INTERPRETER:
        raise InputError(f"block FP8 needs an NVIDIA GPU of sm_89 or newer, not {device.name}")
    experts, rows, columns = weights.shape
    side = form.scale_block[0]
    if rows % side or columns % side:
        raise InputError(f"block FP8 needs sizes that {side} divides, not {rows} x {columns}")
    shape = (experts, rows // side, columns // side)
    checks.check_tensor(name, scales, shape, (torch.float32,), weights)
    return scales.contiguous()


def new_quantized(rows: int, width: int, form: WeightFormat, like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for FP8 activations and their scales."""
    assert form.activation_group is not None
    values = like.new_empty((rows, width), dtype=FP8)
    return values, like.new_empty((rows, width // form.activation_group), dtype=torch.float32)


def quantize(x: Tensor, form: WeightFormat, device: Device) -> tuple[Tensor, Tensor]:
    """[rows, K] as FP8 values, and a scale for each group of columns."""
    rows, width = x.shape
    values, scales = new_quantized(rows, width, form, x)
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
