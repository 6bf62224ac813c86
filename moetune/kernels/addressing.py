"""Which tensors a descriptor can address, and which calls the Hopper kernels can serve."""

from typing import Any

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.projection import Extras
from moetune.kernels.quantize import FP8
from moetune.kernels.triton_api import can_build_hopper
from moetune.weights import WeightFormat

_PACKED = torch.uint8  # the type of 4-bit weights
# What must divide the length of a gathered row: a step, or in 4 bits the 16 bytes of a copy.
_GATHER_STEPS = {FP8: 128, _PACKED: 32}
_STEP = 64  # along K, in 16-bit values


def describable(tensor: Tensor) -> bool:
    """Whether a tensor descriptor can address it."""
    *outer, inner = tensor.stride()
    step = 16 // tensor.element_size()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(s and s % step == 0 for s in outer)


def as_stored(b: Tensor) -> Tensor:
    return b if b.stride(2) == 1 else b.transpose(1, 2)


def describe_all_rows(describe: Any, stored: Tensor, block: list[int]) -> tuple[Any, int]:
    """All experts' rows as one matrix, and how many rows lie from one expert to the next."""
    experts, rows, columns = stored.shape
    stride_e, stride_row, _ = stored.stride()
    expert_rows = stride_e // stride_row
    shape = [(experts - 1) * expert_rows + rows, columns]
    return describe(stored, shape, [stride_row, 1], block), expert_rows


def hopper_reads(b: Tensor, output_dtype: torch.dtype, gathers: bool) -> bool:
    """What the Hopper kernel asks of any GEMM's weights and output."""
    stored = as_stored(b)
    return (
        output_dtype in checks.SIXTEEN_BIT_FLOATS
        and describable(stored)
        and stored.stride(0) % stored.stride(1) == 0
        # Stored along N, a step past the end would read the next expert's weights.
        and (stored is b or (b.element_size() > 1 and b.shape[2] % _STEP == 0 and not gathers))
        and can_build_hopper()
    )


def hopper_takes(weights: WeightFormat, extras: Extras, dtype: torch.dtype) -> bool:
    """Whether a Hopper kernel has what these weights come with, for tokens of this type."""
    if weights.code:
        return weights.code == "int4" or dtype == torch.bfloat16
    return not extras.interleaved and (extras.bias is None or weights.scale_block is None)


def hopper_serves(a: Tensor, b: Tensor) -> bool:
    """Whether the Hopper kernel can run a bare GEMM on these tensors."""
    return describable(a) and hopper_reads(b, a.dtype, gathers=False)


def hopper_serves_up(hidden: Tensor, w_up: Tensor) -> bool:
    # FP8 rows are a dense copy. Triton learns the alignment of others only from a stride that 16
    # divides.
    aligned = w_up.dtype == FP8 or (describable(hidden) and hidden.stride(0) % 16 == 0)
    whole_steps = hidden.shape[1] % _GATHER_STEPS.get(w_up.dtype, _STEP) == 0
    return aligned and whole_steps and hopper_reads(w_up, hidden.dtype, gathers=True)


def hopper_serves_down(hidden: Tensor, w_down: Tensor, scatters: bool) -> bool:
    _, width, ffn = w_down.shape
    # It loads rows, and a scatter adds to them, in pieces of 16 bytes.
    aligned = ffn * w_down.element_size() % 16 == 0 and not (scatters and width % 8)
    return aligned and hopper_reads(w_down, hidden.dtype, gathers=False)


def hopper_merges(w_down: Tensor, up: Extras, down: Extras) -> bool:
    """What the merged kernel asks beyond the two that it replaces."""
    whole_lines = w_down.shape[2] % _STEP == 0
    return whole_lines and w_down.stride(2) == 1 and up.bias is None and down.bias is None
