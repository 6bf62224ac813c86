"""Launches one grouped GEMM, on the kernel and the load path that its config and tensors allow."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moetune.kernels import checks
from moetune.kernels.addressing import as_stored, describable, describe_all_rows
from moetune.kernels.jit.gemm import grouped_gemm
from moetune.kernels.jit.rows import finish_splits
from moetune.kernels.launcher import launch
from moetune.kernels.permute import is_compact
from moetune.kernels.projection import NO_EXTRAS, Extras
from moetune.kernels.schedule import Routes, max_tiles
from moetune.kernels.triton_api import (
    INTERPRETED,
    clustered_kernel,
    hopper_kernel,
    widening_kernel,
)
from moetune.spec import Device
from moetune.spec.sizes import cdiv
from moetune.targets.native.config import GemmConfig
from moetune.targets.native.limits import steps_outward, widening_run
from moetune.targets.native.resources import (
    programs_per_sm,
    specialized_registers,
    widening_registers,
)
from moetune.weights import WeightFormat

_FINISH_BLOCK = 512


class Gemm(NamedTuple):
    """c[row] = activation(a[source of row] @ b[expert of row].T)."""

    a: Tensor  # [rows or tokens, K], each row contiguous
    b: Tensor  # [E, N, K], or [E, 2N, K] if gated; any strides
    c: Tensor  # [rows, N], contiguous; or from `new_parts` or `new_compact`
    tiles: Tensor | Routes  # a tile table, or the routes from which each tile finds its rows
    weights: WeightFormat  # of b
    top_k: int = 0  # if not 0, rows of `a` are tokens and are gathered
    order: Tensor | None = None  # with a table and top_k: each row's route
    position: Tensor | None = None  # with no table: receives each route's row
    activation: str = "none"
    gated: bool = False
    a_scale: Tensor | None = None
    b_scale: Tensor | None = None
    c_scale: Tensor | None = None  # c is FP8, and this receives its scales
    eviction: str = ""  # the L2 cache's policy for c
    destinations: Tensor | None = None  # each row's token and weight; c is then the zeroed output
    span: int | None = None  # in a scatter: column tiles to finish for all experts at a time
    zeroes: bool = False  # whether to zero the rows of c that no tile has
    extras: Extras = NO_EXTRAS  # of b
    pending: Tensor | None = None  # Hopper: the counters of jit/progress.py

    @property
    def width(self) -> int:
        """The values in a row of c."""
        return self.b.shape[1] if is_compact(self.c) else self.c.shape[1]


def _describe_weights(gemm: Gemm, config: GemmConfig) -> TensorDescriptor | None:
    b = gemm.b
    if b.stride(2) == 1:
        block = [1, config.width(gemm.gated), config.block_k // gemm.weights.per_element]
    elif gemm.gated or gemm.weights.scaled:
        # The up half may start off TMA's 16-byte grid, and quantised weights lie along K.
        return None
    else:
        b, block = b.transpose(1, 2), [1, config.block_k, config.block_n]
    return TensorDescriptor(b, b.shape, b.stride(), block) if describable(b) else None


def _launch_specialized(gemm: Gemm, config: GemmConfig, device: Device, programs: int) -> None:
    a, b = gemm.a, as_stored(gemm.b)
    kernel, describe, unit = hopper_kernel(b.element_size(), gemm.b_scale is not None)
    n, k = config.block_n, config.block_k
    weights, expert_rows = describe_all_rows(describe, b, [n // 2, k] if b is gemm.b else [k, n])
    if not gemm.top_k:
        a = describe(a, a.shape, a.stride(), [min(unit, config.block_m), k])
    launch(
        kernel, programs,
        a, weights, gemm.c, gemm.a_scale, gemm.b_scale, gemm.c_scale,
        gemm.extras.factor, gemm.extras.bias, gemm.destinations, gemm.span,
        gemm.tiles, gemm.order, len(gemm.c), gemm.a.stride(0), expert_rows, gemm.pending,
        *((b, b.stride(1)) if config.prefetch and b is gemm.b else (None, None)),
        N=gemm.width, K=gemm.b.shape[2], TOP_K=gemm.top_k,
        ACTIVATION=gemm.activation, GATED=gemm.gated, EVICTION=gemm.eviction,
        BLOCK_M=config.block_m, BLOCK_N=n, STAGES=config.stages, K_MAJOR=b is gemm.b,
        SWAP=bool(config.swap), OVERLAP=bool(config.overlap), ZEROES=gemm.zeroes,
        FACTORS=gemm.extras.factors, PACED=bool(config.paced),
        # In block FP8 the consumers are two groups, of which the kernel starts the second itself.
        num_warps=config.warps if gemm.b_scale is None else config.warps // 2,
        maxnreg=specialized_registers(config), **checks.dependent_launch(device),
    )  # fmt: skip


def _launch_clustered(gemm: Gemm, config: GemmConfig, device: Device, programs: int) -> None:
    a, b = gemm.a, as_stored(gemm.b)
    kernel, describe_rows, describe_weights = clustered_kernel()
    n, k = config.block_n, config.block_k
    weights, expert_rows = describe_all_rows(describe_weights, b, [n, k] if b is gemm.b else [k, n])
    launch(
        kernel, min(programs, device.sm_count // 2),
        describe_rows(a, a.shape, a.stride(), [config.block_m, k]), weights, gemm.c,
        gemm.tiles, len(gemm.c), expert_rows,
        N=gemm.width, K=gemm.b.shape[2], EVICTION=gemm.eviction, STAGES=config.stages,
        K_MAJOR=b is gemm.b, ZEROES=gemm.zeroes, num_ctas=2, num_warps=config.warps,
        maxnreg=specialized_registers(config), **checks.dependent_launch(device),
    )  # fmt: skip


def stored_parts(config: GemmConfig, weights: WeightFormat, n: int, k: int) -> int:
    """How often a Hopper kernel reports each row, with weights of n rows and k columns."""
    run = widening_run(k) if weights.code and config.persistent else 1
    return cdiv(n, run * config.block_n)


def _launch_widening(gemm: Gemm, config: GemmConfig, device: Device, tiles_m: int) -> None:
    a, words = gemm.a, gemm.b.view(torch.int32)
    kernel, describe = widening_kernel(config.block_k // 2)
    block = [config.block_n // 2, config.block_k // 8]
    weights, expert_rows = describe_all_rows(describe, words, block)
    width, depth = gemm.width, a.shape[1]
    run = widening_run(depth) if config.persistent else 1
    launch(
        kernel, tiles_m * cdiv(width, run * config.width(gemm.gated)),
        a, weights, gemm.c, gemm.b_scale, *gemm.extras.tensors, gemm.destinations,
        gemm.span and cdiv(gemm.span, run), gemm.tiles, gemm.order, a.stride(0), expert_rows,
        gemm.pending, N=width, K=depth, TOP_K=gemm.top_k,
        ACTIVATION=gemm.activation, GATED=gemm.gated, EVICTION=gemm.eviction,
        BLOCK_M=config.block_m, BLOCK_K=config.block_k, STAGES=config.stages, RUN=run,
        OUTWARD=steps_outward(config, depth),
        **gemm.extras.constants(gemm.weights), num_warps=config.warps,
        maxnreg=widening_registers(config), **checks.dependent_launch(device),
    )  # fmt: skip


def launch_gemm(gemm: Gemm, config: GemmConfig, device: Device) -> None:
    """The config must be `runnable`. Strides that TMA cannot serve are loaded through pointers."""
    a, b, c, tiles = gemm[:4]
    rows, width = len(c if gemm.destinations is None else a), gemm.width // config.splits
    experts, _, elements = b.shape
    depth = elements * gemm.weights.per_element
    if gemm.extras.interleaved:  # a gate row lies beside its up row, so one product gives both
        gemm, width = gemm._replace(gated=False), 2 * width
    inline = isinstance(tiles, Routes)
    tiles_m = rows if inline else max_tiles(rows, experts, config.block_m)
    if config.specialized and gemm.weights.code:
        _launch_widening(gemm, config, device, tiles_m)
        return
    programs = tiles_m * cdiv(width, config.width(gemm.gated)) * config.splits
    persistent = bool(config.persistent) and not inline
    if persistent:
        programs = min(programs, device.sm_count * programs_per_sm(config, device, gemm.weights))
    if config.clustered:
        _launch_clustered(gemm, config, device, programs)
        return
    if config.specialized:
        _launch_specialized(gemm, config, device, programs)
        return

    use_tma = config.tma and (device.capability >= 90 or INTERPRETED)
    b_described = _describe_weights(gemm, config) if use_tma else None
    a_described = None
    if use_tma and not gemm.top_k and describable(a):
        a_described = TensorDescriptor(a, a.shape, a.stride(), [config.block_m, config.block_k])
    schedule = (
        (None, None, *tiles.arguments)
        if isinstance(tiles, Routes)
        else (tiles, gemm.order, None, None, 0)
    )
    launch(
        grouped_gemm, programs,
        a_described or a, b_described or b, c, gemm.a_scale, gemm.b_scale, gemm.c_scale,
        *gemm.extras.tensors, gemm.destinations, gemm.span, *schedule, rows, gemm.position,
        a.stride(0), *b.stride(),
        E=experts, N=width, K=depth, TOP_K=gemm.top_k, ACTIVATION=gemm.activation, GATED=gemm.gated,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        A_TMA=a_described is not None, B_TMA=b_described is not None, B_K_MAJOR=b.stride(2) == 1,
        SWAP=bool(config.swap), PERSISTENT=persistent, SPLITS=config.splits,
        EVICTION=gemm.eviction, ZEROES=gemm.zeroes, INTERLEAVED=gemm.extras.interleaved,
        **gemm.extras.constants(gemm.weights),
        num_warps=config.warps, num_stages=config.stages, **checks.dependent_launch(device),
    )  # fmt: skip


def new_parts(rows: int, b: Tensor, config: GemmConfig) -> Tensor:
    """Room for a split GEMM's fp32 sums: in each row, those of every part of K side by side."""
    return b.new_empty((rows, config.splits * b.shape[1]), dtype=torch.float32)


def launch_whole(gemm: Gemm, config: GemmConfig, device: Device) -> None:
    """As `launch_gemm`, but c is always the result: a split GEMM's parts are added into it."""
    if config.splits == 1:
        launch_gemm(gemm, config, device)
        return
    rows, width = gemm.c.shape
    parts = new_parts(rows, gemm.b, config)
    launch_gemm(gemm._replace(c=parts, activation="none", gated=False), config, device)
    launch(
        finish_splits, rows * cdiv(width, _FINISH_BLOCK), parts, gemm.c,
        N=width, SPLITS=config.splits, ACTIVATION=gemm.activation, GATED=gemm.gated,
        BLOCK=_FINISH_BLOCK, **checks.dependent_launch(device),
    )  # fmt: skip
