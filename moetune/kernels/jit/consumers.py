"""The 16-bit consumer of the Hopper GEMM, which multiplies the ring's stages.

A tile picks the smallest mix of matrix instructions that covers its rows, in units of 32, so an
expert with 130 rows costs 160 rows of arithmetic and not 256.
"""

from moetune.kernels.jit.epilogue import rows_to_store, store_tile
from moetune.kernels.jit.held import HELD_ROWS, hold, store_piece
from moetune.kernels.jit.multiply import accumulator, await_stage, multiply
from moetune.kernels.jit.ring import UNIT, advance, receive, release, rows_of
from moetune.kernels.triton_api import gl, gluon, warpgroup_mma_wait


@gluon.jit
def _units(tile, BLOCK_M: gl.constexpr):
    """The tile's height in units, 0 if it is empty.

    Small tiles are rounded up to one of the three largest heights: each height costs compile time.
    """
    start, end, _ = tile
    return gl.where(start < end, gl.maximum(gl.cdiv(end - start, UNIT), BLOCK_M // UNIT - 2), 0)


@gluon.jit
def _consume_run(
    c, destinations, tile, ring, notes, stage, phase, ROWS: gl.constexpr, K: gl.constexpr,
    GATHERED: gl.constexpr, OUTPUT: gl.constexpr, BLOCK_M: gl.constexpr,
    SWAP: gl.constexpr, K_MAJOR: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Multiply and store tiles while they have ROWS rows: a power of two, and perhaps one unit."""
    head, tail, weights, full, empty = ring
    BLOCK_N: gl.constexpr = weights.shape[1 if K_MAJOR else 2]
    STEPS: gl.constexpr = (K - 1) // head.shape[2] + 1
    EXTRA: gl.constexpr = ROWS & (ROWS - 1) != 0
    MAIN: gl.constexpr = ROWS - UNIT if EXTRA else ROWS
    # Without swapping, every warp needs 16 rows of its own, so a short tile must swap.
    SWAP_MAIN: gl.constexpr = SWAP or MAIN < BLOCK_N // 2
    HOLDS: gl.constexpr = OVERLAP and ROWS == HELD_ROWS  # a larger tile leaves no registers
    if HOLDS:
        last = (tile[0], tile[0], tile[2])  # an empty tile, since nothing is held yet
        held = hold(accumulator(MAIN, BLOCK_N, False, 16), c.dtype.element_ty)
    while _units(tile, BLOCK_M) == ROWS // UNIT:
        start, end, tile_n = tile
        acc = accumulator(MAIN, BLOCK_N, SWAP_MAIN, 16)
        rows = rows_to_store(destinations, start, end, MAIN, BLOCK_N // 2, SWAP_MAIN)
        if EXTRA:
            extra = accumulator(UNIT, BLOCK_N, True, 16)
            extra_rows = rows_to_store(destinations, start + MAIN, end, UNIT, BLOCK_N // 2, True)
        for step in range(STEPS):
            await_stage(full, stage, phase, GATHERED)
            x, w = rows_of(head, tail, stage, 0, MAIN), weights.index(stage)
            issued = multiply(x, w, acc, step > 0, SWAP_MAIN, K_MAJOR)
            # This step stays in flight; once the one before it has ended, that one's stage is free.
            if EXTRA:
                x = rows_of(head, tail, stage, MAIN, UNIT)
                also = multiply(x, w, extra, step > 0, True, K_MAJOR)
                acc, extra = warpgroup_mma_wait(2, deps=[issued, also])
            else:
                acc = warpgroup_mma_wait(1, deps=[issued])
            release(empty, stage, step > 0)
            stage, phase = advance(stage, phase, full.shape[0])
            if HOLDS:
                for piece in gl.static_range(len(held)):
                    if step == piece * STEPS // len(held):
                        store_piece(held[piece], c, last, piece, BLOCK_N, OUTPUT)
        if EXTRA:
            acc, extra = warpgroup_mma_wait(0, deps=[acc, extra])
        else:
            acc = warpgroup_mma_wait(0, deps=[acc])
        release(empty, stage, True)
        if EXTRA:
            store_tile(extra, c, extra_rows, tile_n, OUTPUT, True)
        if HOLDS:
            held, last = hold(acc, c.dtype.element_ty), tile
        else:
            store_tile(acc, c, rows, tile_n, OUTPUT, SWAP_MAIN)
        tile = receive(notes, full, stage, phase)
    if HOLDS:
        for piece in gl.static_range(len(held)):
            store_piece(held[piece], c, last, piece, BLOCK_N, OUTPUT)
    return tile, stage, phase


@gluon.jit
def consume(
    c, destinations, ring, notes, K: gl.constexpr, GATHERED: gl.constexpr, OUTPUT: gl.constexpr,
    BLOCK_M: gl.constexpr, SWAP: gl.constexpr, K_MAJOR: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 0
    tile = receive(notes, ring[3], stage, phase)
    while tile[0] < tile[1]:
        for size in gl.static_range(max(BLOCK_M // UNIT - 2, 1), BLOCK_M // UNIT + 1):
            if _units(tile, BLOCK_M) == size:
                tile, stage, phase = _consume_run(
                    c, destinations, tile, ring, notes, stage, phase, size * UNIT,
                    K, GATHERED, OUTPUT, BLOCK_M, SWAP, K_MAJOR, OVERLAP,
                )  # fmt: skip
