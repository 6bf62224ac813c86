"""The Hopper GEMM on gathered rows, with training's epilogues. The producer is the usual one."""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.consumers import _units
from moetune.kernels.jit.multiply import accumulator, await_stage, multiply
from moetune.kernels.jit.producer import produce
from moetune.kernels.jit.ring import COPIERS, UNIT, advance, receive, release, rows_of
from moetune.kernels.jit.training.fused_epilogues import (
    prefetch_preactivation,
    row_weights,
    store_gradients,
    store_with_preactivation,
)
from moetune.kernels.triton_api import fence_async_shared, gl, gluon, mbarrier, warpgroup_mma_wait

BLOCK_N = gl.constexpr(256)
BLOCK_K = gl.constexpr(64)
_PREFETCH_STEPS = gl.constexpr(6)  # before a tile's end; streamed lines soon leave the L2 cache


@gluon.jit
def _consume_run(
    results, routing, tile, ring, notes, stage, phase,
    ROWS: gl.constexpr, BLOCK_M: gl.constexpr, K: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """As the run of jit/consumers.py. The weights lie along K only in the forward pass."""
    head, tail, weights, full, empty = ring
    FORWARD: gl.constexpr = len(routing) == 0
    STEPS: gl.constexpr = K // BLOCK_K
    EXTRA: gl.constexpr = ROWS & (ROWS - 1) != 0
    MAIN: gl.constexpr = ROWS - UNIT if EXTRA else ROWS
    SWAP: gl.constexpr = MAIN < BLOCK_N // 2
    while _units(tile, BLOCK_M) == ROWS // UNIT:
        start, end, tile_n = tile
        extra_tile = (start + MAIN, end, tile_n)
        acc = accumulator(MAIN, BLOCK_N, SWAP, 16)
        if EXTRA:
            extra = accumulator(UNIT, BLOCK_N, True, 16)
        if not FORWARD:
            shares = row_weights(routing, tile, MAIN, SWAP)
            if EXTRA:
                extra_shares = row_weights(routing, extra_tile, UNIT, True)
        for step in range(STEPS):
            await_stage(full, stage, phase, True)
            x, w = rows_of(head, tail, stage, 0, MAIN), weights.index(stage)
            issued = multiply(x, w, acc, step > 0, SWAP, FORWARD)
            if EXTRA:
                x = rows_of(head, tail, stage, MAIN, UNIT)
                also = multiply(x, w, extra, step > 0, True, FORWARD)
                acc, extra = warpgroup_mma_wait(2, deps=[issued, also])
            else:
                acc = warpgroup_mma_wait(1, deps=[issued])
            release(empty, stage, step > 0)
            stage, phase = advance(stage, phase, full.shape[0])
            if not FORWARD:  # noqa: SIM102 (the outer test is made at compile time)
                if step == max(STEPS - _PREFETCH_STEPS, 0):
                    prefetch_preactivation(results[0], tile, ROWS, BLOCK_N, OUTPUT)
        if EXTRA:
            acc, extra = warpgroup_mma_wait(0, deps=[acc, extra])
        else:
            acc = warpgroup_mma_wait(0, deps=[acc])
        release(empty, stage, True)
        if FORWARD:
            if EXTRA:
                store_with_preactivation(extra, results, extra_tile, OUTPUT, True)
            store_with_preactivation(acc, results, tile, OUTPUT, SWAP)
        else:
            if EXTRA:
                store_gradients(extra, results, extra_shares, extra_tile, OUTPUT, True)
            store_gradients(acc, results, shares, tile, OUTPUT, SWAP)
        tile = receive(notes, full, stage, phase)
    return tile, stage, phase


@gluon.jit
def _consume(
    results, routing, ring, notes, BLOCK_M: gl.constexpr, K: gl.constexpr, OUTPUT: gl.constexpr
):
    stage = 0
    phase = 0
    tile = receive(notes, ring[3], stage, phase)
    while tile[0] < tile[1]:
        for size in gl.static_range(BLOCK_M // UNIT - 2, BLOCK_M // UNIT + 1):
            if _units(tile, BLOCK_M) == size:
                tile, stage, phase = _consume_run(
                    results, routing, tile, ring, notes, stage, phase,
                    size * UNIT, BLOCK_M, K, OUTPUT,
                )  # fmt: skip


@gluon.jit
def fused_gemm(
    a, b, z, activated, z_grad, dots, routing_weights, scale, tiles, order, stride_a, expert_rows,
    F: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr, ACTIVATION: gl.constexpr,
    BLOCK_M: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """One of two GEMMs of a gated layer, on tiles of 128 or 160 rows.

    With no `routing_weights` it is the up GEMM, which also stores the pre-activation z. With them
    it multiplies the output's gradient by the down weights, reads z, and writes what
    `activation_gradient` would, with `activated` as that kernel's `weighted`.
    """
    FORWARD: gl.constexpr = routing_weights is None
    WIDTH: gl.constexpr = BLOCK_N // 2 if FORWARD else BLOCK_N
    TILES_N: gl.constexpr = (F + WIDTH - 1) // WIDTH
    HEAD: gl.constexpr = 128
    OUTPUT: gl.constexpr = (F, ACTIVATION, True, "")
    STORED: gl.constexpr = [BLOCK_N, BLOCK_K] if FORWARD else [BLOCK_K, BLOCK_N]
    weights = gl.allocate_shared_memory(b.dtype, [STAGES, STORED[0], STORED[1]], b.layout)
    head = gl.allocate_shared_memory(b.dtype, [STAGES, HEAD, BLOCK_K], b.layout)
    if BLOCK_M > HEAD:
        tail = gl.allocate_shared_memory(b.dtype, [STAGES, UNIT, BLOCK_K], b.layout)
    else:
        tail = head
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes = gl.allocate_shared_memory(gl.int32, [3 * STAGES, 1], plain)
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1 + COPIERS)
        mbarrier.init(empty.index(stage), count=1)
    fence_async_shared()
    await_inputs(PDL)
    tiles_m = gl.load(tiles)
    if gl.program_id(0) < tiles_m * TILES_N:
        ring = (head, tail, weights, full, empty)
        operands = (a, stride_a, b, expert_rows)
        routing = () if FORWARD else (order, routing_weights, scale)
        gl.warp_specialize(
            [
                (_consume, ((z, activated, z_grad, dots), routing, ring, notes,
                            BLOCK_M, K, OUTPUT)),
                (produce, (operands, order, tiles, tiles_m, None, ring, notes, (),
                           F, K, TOP_K, FORWARD, BLOCK_M, TILES_N, FORWARD, False)),
            ],
            [4],
            [56],
        )  # fmt: skip
