"""Both GEMMs of a 16-bit layer in one Hopper kernel, so that the activations stay on the chip.

Up tiles store them to be held in the L2 cache. The last down tile that reads a row drops it from
there, so it is never written to memory. rounds.py has the order of the tiles.
"""

from moetune.kernels.jit.cache import LINE_BYTES, discard
from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.consumers import height_in_units, least_units, swaps_main
from moetune.kernels.jit.epilogue import store_tile
from moetune.kernels.jit.multiply import await_sums, multiply_stage, new_sums
from moetune.kernels.jit.ring import COPIERS, UNIT, new_ring, receive, release
from moetune.kernels.jit.rounds import plan_rounds, tile_of_turn
from moetune.kernels.jit.row_tile_counts import (
    ONE_TILE,
    await_stored,
    report_read,
    report_stored,
    was_last,
)
from moetune.kernels.jit.tile_loads import end_loads, load_tile
from moetune.kernels.jit.tiles import CLAIMED, locate_with_row_tile
from moetune.kernels.triton_api import gl, gluon, sync_warps

_LINE = gl.constexpr(LINE_BYTES.value // 2)  # values


@gluon.jit
def _locate(tiles, number, FIRST: gl.constexpr, ACROSS: gl.constexpr, BOTH: gl.constexpr):
    """A tile, its row tile, and its note, which numbers a row tile's up and then down tiles."""
    counted, start, end, tile_n, row_tile = locate_with_row_tile(tiles, number, 0, None, ACROSS)
    return (counted % ONE_TILE, start, end, tile_n), row_tile, row_tile * BOTH + FIRST + tile_n


@gluon.jit
def _produce(
    up, down, order, tiles, held_rows, ring, notes,
    H: gl.constexpr, F: gl.constexpr, TOP_K: gl.constexpr, GATED: gl.constexpr,
    BLOCK_M: gl.constexpr, UPS: gl.constexpr, DOWNS: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 1
    # Even the first turn is claimed, since a program that has not started must not own a tile.
    turn = gl.atomic_add(tiles + CLAIMED, 1, sem="relaxed")
    rounds = plan_rounds(tiles, held_rows, gl.num_programs(0), UPS)
    while turn < rounds[0] * (UPS + DOWNS):
        is_up, number = tile_of_turn(turn, rounds, UPS, DOWNS)
        if is_up:
            tile, row_tile, note = _locate(tiles, number, 0, UPS, UPS + DOWNS)
            stage, phase, _ = load_tile(
                up, order, tile, note, ring, notes, (), None, (), stage, phase,
                F, H, TOP_K, GATED, BLOCK_M, K_MAJOR=True, HAS_TERMS=False, COPIED=True,
            )  # fmt: skip
        else:
            tile, row_tile, note = _locate(tiles, number, UPS, DOWNS, UPS + DOWNS)
            await_stored(tiles, row_tile, UPS)
            stage, phase, _ = load_tile(
                down, None, tile, note, ring, notes, (), None, (), stage, phase,
                H, F, 0, False, BLOCK_M, K_MAJOR=True, HAS_TERMS=False, COPIED=True,
            )  # fmt: skip
        turn = gl.atomic_add(tiles + CLAIMED, 1, sem="relaxed")
    end_loads(ring, notes, stage, phase, True)


@gluon.jit
def _store(sums, c, start, end, tile_n, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    if len(sums) > 1:
        MAIN: gl.constexpr = sums[0].shape[1 if SWAP else 0]
        store_tile(sums[1], c, (start + MAIN, end), tile_n, OUTPUT, True)
    store_tile(sums[0], c, (start, end), tile_n, OUTPUT, SWAP)


@gluon.jit
def _discard_activations(activated, start, end, F: gl.constexpr):
    THREADS: gl.constexpr = 32 * gl.num_warps()
    lane = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    rows, lines = activated + start.to(gl.int64) * F, (end - start) * (F // _LINE)
    for first in range(0, lines, THREADS):
        discard(rows + (first + lane) * _LINE, first + lane < lines)


@gluon.jit
def _consume_tile(
    activated, results, tiles, tile, ring, stage, phase, ROWS: gl.constexpr,
    UP: gl.constexpr, DOWN: gl.constexpr, UPS: gl.constexpr, DOWNS: gl.constexpr,
    SWAP: gl.constexpr,
):  # fmt: skip
    BLOCK_N: gl.constexpr = ring[2].shape[1]
    BLOCK_K: gl.constexpr = ring[2].shape[2]
    SWAP_MAIN: gl.constexpr = swaps_main(ROWS, BLOCK_N, SWAP)
    start, end, note = tile
    row_tile, column = note // (UPS + DOWNS), note % (UPS + DOWNS)
    sums = new_sums(ROWS, BLOCK_N, SWAP_MAIN, 16)
    # Each GEMM's K is the other's N. As in block FP8, no proxy fence follows the copies.
    for step in range(gl.where(column < UPS, DOWN[0] // BLOCK_K, UP[0] // BLOCK_K)):
        sums, stage, phase = multiply_stage(ring, sums, stage, phase, step, SWAP_MAIN, True, False)
    sums = await_sums(sums, 0)
    release(ring[4], stage, True)
    if column < UPS:
        _store(sums, activated, start, end, column, UP, SWAP_MAIN)
        # This cannot be put off until the next tile, which may be waiting for it.
        sync_warps()
        report_stored(tiles, row_tile)
    else:
        report = report_read(tiles, row_tile)
        _store(sums, results, start, end, column - UPS, DOWN, SWAP_MAIN)
        if was_last(report, UPS, DOWNS):
            _discard_activations(activated, start, end, UP[0])
    return stage, phase


@gluon.jit
def _consume(
    activated, results, tiles, ring, notes, BLOCK_M: gl.constexpr,
    UP: gl.constexpr, DOWN: gl.constexpr, UPS: gl.constexpr, DOWNS: gl.constexpr,
    SWAP: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 0
    tile = receive(notes, ring[3], stage, phase)
    while tile[0] < tile[1]:
        for size in gl.static_range(max(least_units(BLOCK_M), 1), BLOCK_M // UNIT + 1):
            if height_in_units(tile, BLOCK_M) == size:
                stage, phase = _consume_tile(
                    activated, results, tiles, tile, ring, stage, phase, size * UNIT,
                    UP, DOWN, UPS, DOWNS, SWAP,
                )  # fmt: skip
        tile = receive(notes, ring[3], stage, phase)


@gluon.jit(do_not_specialize=["held_rows"])
def merged_gemms(
    hidden, stride, activated, results, order, tiles, held_rows,
    w_up, up_rows, up_values, up_stride, w_down, down_rows, down_values, down_stride,
    H: gl.constexpr, F: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, EVICTION: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr, SWAP: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """Each GEMM's weights come as in `specialized_gemm`. EVICTION is for the results.

    `activated` is room for [routes, F], in whole cache lines. Its values are undefined afterwards.
    """
    WIDTH: gl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    UPS: gl.constexpr = (F + WIDTH - 1) // WIDTH
    DOWNS: gl.constexpr = (H + BLOCK_N - 1) // BLOCK_N
    UP: gl.constexpr = (F, ACTIVATION, GATED, "evict_last")
    DOWN: gl.constexpr = (H, "none", False, EVICTION)
    ring, notes = new_ring(w_up, BLOCK_M, BLOCK_N, STAGES, True, 1 + COPIERS, 1)
    await_inputs(PDL)
    up = (hidden, stride, w_up, up_rows)
    down = (activated, gl.to_tensor(F), w_down, down_rows)
    if up_values is not None:
        up = (hidden, stride, w_up, up_rows, up_values, up_stride)
        down = (activated, gl.to_tensor(F), w_down, down_rows, down_values, down_stride)
    gl.warp_specialize(
        [
            (_consume, (activated, results, tiles, ring, notes,
                        BLOCK_M, UP, DOWN, UPS, DOWNS, SWAP)),
            (_produce, (up, down, order, tiles, held_rows, ring, notes,
                        H, F, TOP_K, GATED, BLOCK_M, UPS, DOWNS)),
        ],
        [COPIERS // 32],
        [64],
    )  # fmt: skip
