"""The bare grouped GEMM, with the calling convention of torch._grouped_mm."""

from collections.abc import Callable

from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.addressing import hopper_serves
from moetune.kernels.gemm import Gemm, launch_whole
from moetune.kernels.jit.schedule import tile_groups
from moetune.kernels.launcher import launch
from moetune.kernels.plan import runnable
from moetune.kernels.schedule import bins, new_tiling
from moetune.spec import MAX_EXPERTS, check_size
from moetune.spec.sizes import cdiv
from moetune.targets.native.clusters import triton_has_clusters
from moetune.targets.native.config import GemmConfig, unclustered
from moetune.targets.native.limits import check_gemm

# What one scheduler program writes of each group if they are equal, and in all if one has all rows.
_TILES_PER_GROUP = 8
_TILES_PER_PROGRAM = 128


def config_as_run(config: GemmConfig, a: Tensor, b: Tensor) -> GemmConfig:
    """The config, or its stand-in. `b` is [G, N, K], in either memory order."""
    if config.clustered and not triton_has_clusters():
        config = unclustered(config)
    return runnable(
        config, checks.FORMATS[b.dtype], bool(config.specialized) and hopper_serves(a, b)
    )


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    config: GemmConfig,
    after_schedule: Callable[[], None] | None = None,
) -> Tensor:
    """Multiply each group of rows by its own matrix, accumulating in fp32.

    Args:
        a: [S, K] with `offs`, or [G, M, K] without.
        b: [G, K, N], in either memory order.
        offs: [G], each group's end row. Rows past the last end come out as zero.
        after_schedule: called between the scheduler's launch and the GEMM's.

    Returns:
        [S, N] or [G, M, N].
    """
    checks.check_tensor("b", b, (None, None, None), checks.FLOATS)
    device = checks.tensor_device(b)
    groups, depth, width = b.shape
    check_size("the number of groups", groups, MAX_EXPERTS)
    if offs is not None:
        checks.check_tensor("with offs, a", a, (None, depth), (b.dtype,), b)
        checks.check_tensor("offs", offs, (groups,), checks.INDICES, b)
        offs = offs.contiguous()
    elif isinstance(a, Tensor) and a.dim() == 2:
        raise InputError("a 2-D a needs offs, the end row of each group")
    else:
        checks.check_tensor("a", a, (groups, None, depth), (b.dtype,), b)
    weights = checks.FORMATS[b.dtype]
    check_gemm(config, device, weights)
    shape = (*a.shape[:-1], width)
    if a.numel() == 0 or width == 0:
        return a.new_zeros(shape)

    a, b = checks.with_dense_rows(a.reshape(-1, depth)), b.transpose(1, 2)
    rows = len(a)
    checks.check_rows("rows", rows)
    config = config_as_run(config, a, b)
    out = a.new_empty(shape)
    tiling = new_tiling(rows, groups, config, weights, a)
    row_tiles = cdiv(rows, config.block_m)
    # Few programs, since each keeps the GEMM off a multiprocessor.
    programs = cdiv(row_tiles, min(_TILES_PER_GROUP * groups, _TILES_PER_PROGRAM))
    with checks.on_device_of(a):
        launch(
            tile_groups, min(programs, device.sm_count),
            offs, rows, *tiling,
            G=groups, BINS=bins(groups), **checks.dependent_launch(device),
        )  # fmt: skip
        if after_schedule is not None:
            after_schedule()
        gemm = Gemm(a, b, out.view(rows, width), tiling.table, weights, zeroes=True)
        launch_whole(gemm, config, device)
    return out
