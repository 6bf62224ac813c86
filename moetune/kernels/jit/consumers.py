"""The Hopper GEMM's consumer for weights that have no scales along K.

A tile picks the smallest mix of matrix instructions that covers its rows, in units of 32, so an
expert with 130 rows costs 160 rows of arithmetic and not 256.
"""

from moetune.kernels.jit.epilogue import rows_to_store, store_tile
from moetune.kernels.jit.held import HELD_ROWS, hold, store_piece
from moetune.kernels.jit.multiply import accumulator, await_sums, multiply_stage, new_sums
from moetune.kernels.jit.progress import report_rows
from moetune.kernels.jit.ring import UNIT, main_rows, receive, release
from moetune.kernels.jit.terms import column_terms, column_tile, row_scales, source_rows, with_terms
from moetune.kernels.triton_api import gl, gluon, sync_warps


@gluon.constexpr_function
def least_units(block_m):
    """Small tiles are rounded up to one of the three largest heights: each costs compile time."""
    return block_m // UNIT.value - 2


@gluon.constexpr_function
def swaps_main(rows, block_n, swap):
    """Without swapping, every warp needs 16 rows of its own, so a short tile must swap."""
    return swap or main_rows(rows) < block_n // 2


@gluon.jit
def height_in_units(tile, BLOCK_M: gl.constexpr):
    """The tile's height in units, 0 if it is empty."""
    start, end, _ = tile
    return gl.where(start < end, gl.maximum(gl.cdiv(end - start, UNIT), least_units(BLOCK_M)), 0)


@gluon.jit
def _consume_run(
    c, destinations, pending, terms, tile, ring, notes, stage, phase,
    ROWS: gl.constexpr, K: gl.constexpr,
    TOP_K: gl.constexpr, FACTORS: gl.constexpr, OUTPUT: gl.constexpr, BLOCK_M: gl.constexpr,
    SWAP: gl.constexpr, K_MAJOR: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Multiply and store tiles while they have ROWS rows: a power of two, and perhaps one unit."""
    head, _, weights, full, empty = ring
    BLOCK_N: gl.constexpr = weights.shape[1 if K_MAJOR else 2]
    STEPS: gl.constexpr = (K - 1) // head.shape[2] + 1
    BITS: gl.constexpr = weights.dtype.primitive_bitwidth
    HAS_TERMS: gl.constexpr = terms[2] is not None or terms[3] is not None
    MAIN: gl.constexpr = main_rows(ROWS)
    EXTRA: gl.constexpr = ROWS > MAIN
    SWAP_MAIN: gl.constexpr = swaps_main(ROWS, BLOCK_N, SWAP)
    HOLDS: gl.constexpr = OVERLAP and ROWS == HELD_ROWS  # a larger tile leaves no registers
    REPORTS: gl.constexpr = pending is not None and TOP_K > 0
    if REPORTS:
        stored = (tile[0], tile[0])
    if HOLDS:
        last = (tile[0], tile[0], tile[2])  # an empty tile, since nothing is held yet
        held = hold(accumulator(MAIN, BLOCK_N, False, BITS), c.dtype.element_ty)
    while height_in_units(tile, BLOCK_M) == ROWS // UNIT:
        start, end, tile_n = tile
        sums = new_sums(ROWS, BLOCK_N, SWAP_MAIN, BITS)
        rows = rows_to_store(destinations, start, end, MAIN, BLOCK_N // 2, SWAP_MAIN)
        if EXTRA:
            extra_rows = rows_to_store(destinations, start + MAIN, end, UNIT, BLOCK_N // 2, True)
        if HAS_TERMS:
            columns = column_terms(terms, tile_n, BLOCK_N, FACTORS, OUTPUT)
            tile_n = column_tile(tile_n)
            sources = source_rows(terms, start, end, MAIN, TOP_K)
            if EXTRA:
                extra_sources = source_rows(terms, start + MAIN, end, UNIT, TOP_K)
        for step in range(STEPS):
            sums, stage, phase = multiply_stage(
                ring, sums, stage, phase, step, SWAP_MAIN, K_MAJOR, TOP_K > 0
            )
            # A report waits until the stores have landed. By now they have.
            if REPORTS:  # noqa: SIM102 (the outer test is made at compile time)
                if step == min(2, STEPS - 1):
                    report_rows(pending, stored[0], stored[1])
            if HOLDS:
                for piece in gl.static_range(len(held)):
                    if step == piece * STEPS // len(held):
                        store_piece(held[piece], c, last, piece, BLOCK_N, OUTPUT)
        if HAS_TERMS:  # loaded while the last step is multiplied
            scales = row_scales(terms, sources)
            if EXTRA:
                extra_scales = row_scales(terms, extra_sources)
        sums = await_sums(sums, 0)
        release(empty, stage, True)
        if EXTRA:
            extra = sums[1]
            if HAS_TERMS:
                extra = with_terms(extra, terms, extra_scales, columns, True)
            store_tile(extra, c, extra_rows, tile_n, OUTPUT, True)
        acc = sums[0]
        if HAS_TERMS:
            acc = with_terms(acc, terms, scales, columns, SWAP_MAIN)
        if HOLDS:
            held, last = hold(acc, c.dtype.element_ty), (start, end, tile_n)
        else:
            store_tile(acc, c, rows, tile_n, OUTPUT, SWAP_MAIN)
        if REPORTS:
            stored = (start, end)
        tile = receive(notes, full, stage, phase)
    if REPORTS:
        sync_warps()
        report_rows(pending, stored[0], stored[1])
    if HOLDS:
        for piece in gl.static_range(len(held)):
            store_piece(held[piece], c, last, piece, BLOCK_N, OUTPUT)
    return tile, stage, phase


@gluon.jit
def consume(
    c, destinations, pending, a_scale, order, b_factor, b_bias, ring, notes,
    K: gl.constexpr, TOP_K: gl.constexpr, FACTORS: gl.constexpr, OUTPUT: gl.constexpr,
    BLOCK_M: gl.constexpr, SWAP: gl.constexpr, K_MAJOR: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 0
    tile = receive(notes, ring[3], stage, phase)
    while tile[0] < tile[1]:
        for size in gl.static_range(max(least_units(BLOCK_M), 1), BLOCK_M // UNIT + 1):
            if height_in_units(tile, BLOCK_M) == size:
                tile, stage, phase = _consume_run(
                    c, destinations, pending, (a_scale, order, b_factor, b_bias), tile, ring,
                    notes, stage, phase, size * UNIT, K, TOP_K, FACTORS, OUTPUT,
                    BLOCK_M, SWAP, K_MAJOR, OVERLAP,
                )  # fmt: skip
