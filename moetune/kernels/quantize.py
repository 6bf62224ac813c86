"""Block FP8: weights carry a scale per 128 x 128 block, activations one per 128 columns."""

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.jit.rows import quantize_rows
from moetune.kernels.launcher import launch
from moetune.spec import FP8_BLOCK, Device
from moetune.spec.sizes import cdiv

FP8 = torch.float8_e4m3fn
_GROUPS_PER_PROGRAM = 16


def check_scales(
    name: str, scales: Tensor | None, weights: Tensor, device: Device
) -> Tensor | None:
    """The scales, contiguous, if the weights are FP8 and need them."""
    if weights.dtype != FP8:
        if scales is not None:
            raise InputError(f"{name} is for FP8 weights, and these are {weights.dtype}")
        return None
    if scales is None:
        raise InputError(f"FP8 weights need {name}")
    if device.capability < 89 and device is not checks.INTERPRETER:
        raise InputError(f"block FP8 needs an NVIDIA GPU of sm_89 or newer, not {device.name}")
    experts, rows, columns = weights.shape
    if rows % FP8_BLOCK or columns % FP8_BLOCK:
        raise InputError(f"block FP8 needs sizes that 128 divides, not {rows} x {columns}")
    shape = (experts, rows // FP8_BLOCK, columns // FP8_BLOCK)
    checks.check_tensor(name, scales, shape, (torch.float32,), weights)
    return scales.contiguous()


def new_quantized(rows: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for FP8 values and their scales."""
    values = like.new_empty((rows, width), dtype=FP8)
    return values, like.new_empty((rows, width // FP8_BLOCK), dtype=torch.float32)


def quantize(x: Tensor, device: Device) -> tuple[Tensor, Tensor]:
    """[rows, K] as FP8 values and their scales, [rows, K / 128]."""
    rows, width = x.shape
    values, scales = new_quantized(rows, width, x)
    launch(
        quantize_rows, cdiv(scales.numel(), _GROUPS_PER_PROGRAM),
        x, x.stride(0), scales.numel(), values, scales,
        PER_ROW=width // FP8_BLOCK, GROUPS=_GROUPS_PER_PROGRAM, **checks.dependent_launch(device),
    )  # fmt: skip
    return values, scales
