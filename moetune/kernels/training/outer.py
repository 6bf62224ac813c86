"""Launches the GEMM that sums over each group's rows, and `grouped_mm`'s 2d x 2d form on it."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels import checks
from moetune.kernels.addressing import as_stored, describable
from moetune.kernels.jit.training.outer import grouped_outer
from moetune.kernels.jit.training.sums import group_offsets
from moetune.kernels.launcher import launch
from moetune.kernels.schedule import bins
from moetune.kernels.triton_api import can_build_hopper, hopper_descriptor
from moetune.spec import MAX_EXPERTS, Device, check_size
from moetune.spec.sizes import cdiv
from moetune.targets.native.backward_config import OuterConfig, why_illegal_outer
from moetune.targets.native.backward_rules import default_outer


class Outer(NamedTuple):
    """c[group] = a[sources of its rows].T @ b[its rows]. A group with no rows gets zeros."""

    a: Tensor  # [rows or tokens, M], each row contiguous
    b: Tensor  # [rows, N], likewise
    c: Tensor  # [G, M, N], any strides
    offsets: Tensor  # [G + 1]: each group's first row, and the last one's end
    order: Tensor | None = None  # each row's route, if the rows of `a` are tokens
    top_k: int = 0


def _hopper_serves(outer: Outer) -> bool:
    a, b, c = outer[:3]
    return (
        a.dtype in checks.SIXTEEN_BIT_FLOATS
        and all(map(describable, (a, b, as_stored(c))))
        # Triton learns the alignment of gathered rows only from a stride that 16 divides.
        and a.stride(0) % 16 == 0
        and a.shape[1] % 16 == 0
        and can_build_hopper()
    )


def _launch_specialized(outer: Outer, config: OuterConfig, device: Device, tiles: int) -> None:
    from moetune.kernels.jit.training.outer_specialized import specialized_outer

    a, b, c = outer[:3]
    (rows, width), step = b.shape, b.stride(0)
    stored, block = as_stored(c), [config.block_m, config.block_n // 2]
    launch(
        specialized_outer, min(tiles, device.sm_count),
        a,
        hopper_descriptor(
            b, [rows, rows, width], [step, step, 1], [1, config.block_k, config.block_n]
        ),
        hopper_descriptor(
            stored, stored.shape, stored.stride(), [1, *(block if stored is c else block[::-1])]
        ),
        outer.offsets, outer.order, a.stride(0), tiles,
        M=a.shape[1], N=width, TOP_K=outer.top_k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        STAGES=config.stages, TRANSPOSED=stored is not c,
        num_warps=config.warps, maxnreg=168, **checks.dependent_launch(device),
    )  # fmt: skip


def launch_outer(outer: Outer, config: OuterConfig, device: Device) -> None:
    """The portable kernel stands in where the Hopper kernel cannot address the tensors."""
    a, b, c = outer[:3]
    groups, height, width = c.shape
    tiles = groups * cdiv(height, config.block_m) * cdiv(width, config.block_n)
    if config.specialized and _hopper_serves(outer):
        _launch_specialized(outer, config, device, tiles)
        return
    launch(
        grouped_outer, tiles,
        a, b, c, outer.offsets, outer.order, a.stride(0), b.stride(0), *c.stride(),
        M=height, N=width, TOP_K=outer.top_k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        num_warps=config.warps, num_stages=config.stages, **checks.dependent_launch(device),
    )  # fmt: skip


def grouped_mm_over_rows(
    a: Tensor, b: Tensor, offs: Tensor | None, config: OuterConfig | None = None
) -> Tensor:
    """[M, S] times [S, N], with `offs` [G] cutting S into groups. Returns [G, M, N]."""
    checks.check_tensor("b", b, (None, None), checks.FLOATS)
    device = checks.tensor_device(b)
    checks.check_tensor("a", a, (None, len(b)), (b.dtype,), b)
    if offs is None:
        raise InputError("a 2-D b needs offs, the end of each group")
    checks.check_tensor("offs", offs, (None,), checks.INDICES, b)
    groups, (rows, width), weights = len(offs), b.shape, checks.FORMATS[b.dtype]
    check_size("the number of groups", groups, MAX_EXPERTS)
    checks.check_rows("rows", rows)
    config = config or default_outer(device, groups, rows, len(a), width, weights)
    if reason := why_illegal_outer(config, device, weights):
        raise IllegalConfigError(f"illegal config for the GEMM: {reason}")
    out = b.new_empty((groups, len(a), width))
    if rows == 0 or out.numel() == 0:
        return out.zero_()
    offsets = offs.new_empty(groups + 1, dtype=torch.int32)
    with checks.on_device_of(b):
        left, right = checks.with_dense_rows(a.T), checks.with_dense_rows(b)
        launch(
            group_offsets, 1, offs.contiguous(), rows, offsets,
            G=groups, BINS=bins(groups), **checks.dependent_launch(device),
        )  # fmt: skip
        launch_outer(Outer(left, right, out, offsets), config, device)
    return out
