"""The Hopper GEMM on gathered rows, with training's epilogues. The producer is the usual one."""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.consumers import height_in_units
from moetune.kernels.jit.multiply import await_sums, multiply_stage, new_sums
from moetune.kernels.jit.producer import produce
from moetune.kernels.jit.ring import COPIERS, UNIT, main_rows, new_ring, receive, release
from moetune.kernels.jit.training.fused_epilogues import (
    prefetch_preactivation,
    row_weights,
    store_gradients,
    store_with_preactivation,
)
from moetune.kernels.triton_api import gl, gluon

BLOCK_K = gl.constexpr(64)
_PREFETCH_STEPS = gl.constexpr(6)  # before a tile's end; streamed lines soon leave the L2 cache


@gluon.jit
def _consume_run(
    results, routing, tile, ring, notes, stage, phase,
    ROWS: gl.constexpr, BLOCK_M: gl.constexpr, K: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """As the run of jit/consumers.py. The weights lie along K only in the forward pass."""
    _, _, weights, full, empty = ring
    FORWARD: gl.constexpr = len(routing) == 0
    BLOCK_N: gl.constexpr = weights.shape[1 if FORWARD else 2]
    STEPS: gl.constexpr = K // BLOCK_K
    MAIN: gl.constexpr = main_rows(ROWS)
    EXTRA: gl.constexpr = ROWS > MAIN
    SWAP: gl.constexpr = MAIN < BLOCK_N // 2
    while height_in_units(tile, BLOCK_M) == ROWS // UNIT:
        start, end, tile_n = tile
        extra_tile = (start + MAIN, end, tile_n)
        sums = new_sums(ROWS, BLOCK_N, SWAP, 16)
        if not FORWARD:
            shares = row_weights(routing, tile, MAIN, BLOCK_N, SWAP)
            if EXTRA:
                extra_shares = row_weights(routing, extra_tile, UNIT, BLOCK_N, True)
        for step in range(STEPS):
            sums, stage, phase = multiply_stage(ring, sums, stage, phase, step, SWAP, FORWARD, True)
            if not FORWARD:  # noqa: SIM102 (the outer test is made at compile time)
                if step == max(STEPS - _PREFETCH_STEPS, 0):
                    prefetch_preactivation(results[0], tile, ROWS, BLOCK_N, OUTPUT)
        sums = await_sums(sums, 0)
        release(empty, stage, True)
        if FORWARD:
            if EXTRA:
                store_with_preactivation(sums[1], results, extra_tile, OUTPUT, True)
            store_with_preactivation(sums[0], results, tile, OUTPUT, SWAP)
        else:
            if EXTRA:
                store_gradients(sums[1], results, extra_shares, extra_tile, OUTPUT, True)
            store_gradients(sums[0], results, shares, tile, OUTPUT, SWAP)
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
            if height_in_units(tile, BLOCK_M) == size:
                tile, stage, phase = _consume_run(
                    results, routing, tile, ring, notes, stage, phase,
                    size * UNIT, BLOCK_M, K, OUTPUT,
                )  # fmt: skip


@gluon.jit
def fused_gemm(
    a, b, z, activated, z_grad, dots, routing_weights, scale, tiles, order, stride_a, expert_rows,
    F: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr, ACTIVATION: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """One of two GEMMs of a gated layer, on the tiles that `can_fuse` names.

    With no `routing_weights` it is the up GEMM, which also stores the pre-activation z. With them
    it multiplies the output's gradient by the down weights, reads z, and writes what
    `activation_gradient` would, with `activated` as that kernel's `weighted`.
    """
    FORWARD: gl.constexpr = routing_weights is None
    WIDTH: gl.constexpr = BLOCK_N // 2 if FORWARD else BLOCK_N
    TILES_N: gl.constexpr = (F + WIDTH - 1) // WIDTH
    OUTPUT: gl.constexpr = (F, ACTIVATION, True, "")
    ring, notes = new_ring(b, BLOCK_M, BLOCK_N, STAGES, FORWARD, 1 + COPIERS, 1)
    await_inputs(PDL)
    tiles_m = gl.load(tiles)
    if gl.program_id(0) < tiles_m * TILES_N:
        operands = (a, stride_a, b, expert_rows)
        routing = () if FORWARD else (order, routing_weights, scale)
        gl.warp_specialize(
            [
                (_consume, ((z, activated, z_grad, dots), routing, ring, notes,
                            BLOCK_M, K, OUTPUT)),
                (produce, (operands, order, tiles, tiles_m, None, ring, notes, (), None,
                           F, K, TOP_K, FORWARD, BLOCK_M, TILES_N, FORWARD, False, False)),
            ],
            [4],
            [56],
        )  # fmt: skip
