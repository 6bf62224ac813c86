"""The Hopper GEMM's two block FP8 consumers. Each takes half of a tile's rows.

One scales its product while the other multiplies.
"""

from moetune.kernels.jit.common import FP8_BLOCK
from moetune.kernels.jit.epilogue import rows_to_store, store_half, store_halves
from moetune.kernels.jit.progress import report_early_rows
from moetune.kernels.jit.ring import SHARE, advance, receive, release
from moetune.kernels.jit.scaled_products import (
    add_and_await,
    load_factors,
    start_product,
    zero_half,
)
from moetune.kernels.triton_api import gl, gluon, mbarrier, warpgroup_mma_wait


@gluon.jit
def _next_stage(ring, stage, phase):
    stage, phase = advance(stage, phase, ring[3].shape[0])
    release(ring[4], stage, True)
    return stage, phase


@gluon.jit
def _wide_sums(ring, scaling, stage, phase, FIRST: gl.constexpr, STEPS: gl.constexpr):
    """The sums of SHARE rows, for each half of the weights."""
    full = ring[3]
    low = zero_half(ring, SHARE, False)
    high = low
    product = low
    for _ in range(STEPS):
        mbarrier.wait(full.index(stage), phase)
        started = start_product(ring, stage, product, FIRST, 0)
        factors = load_factors(scaling, stage, low, FIRST)
        product = warpgroup_mma_wait(0, deps=[started])
        low = add_and_await(low, product, factors[0], full, stage, phase)
        product = warpgroup_mma_wait(0, deps=[start_product(ring, stage, product, FIRST, 1)])
        stage, phase = _next_stage(ring, stage, phase)
        high += product * factors[1][:, None]
    return low, high, stage, phase


@gluon.jit
def _swapped_sums(
    ring, scaling, stage, phase, FIRST: gl.constexpr, ROWS: gl.constexpr, STEPS: gl.constexpr
):
    """As `_wide_sums`, for fewer rows. They leave registers for both products at once."""
    zeros = zero_half(ring, ROWS, True)
    low = zeros
    high = zeros
    for _ in range(STEPS):
        mbarrier.wait(ring[3].index(stage), phase)
        first = start_product(ring, stage, zeros, FIRST, 0, True)
        second = start_product(ring, stage, zeros, FIRST, 1, True)
        factors = load_factors(scaling, stage, low, FIRST, True)
        products = warpgroup_mma_wait(0, deps=[first, second])
        stage, phase = _next_stage(ring, stage, phase)
        low += products[0] * factors[0][None, :]
        high += products[1] * factors[1][None, :]
    return low.permute(1, 0), high.permute(1, 0), stage, phase


@gluon.jit
def _overlapped_tiles(
    c, destinations, ring, notes, scaling, tile, stage, phase,
    FIRST: gl.constexpr, STEPS: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Take tiles while they have rows from FIRST on, and store each half during a product.

    For the low half that is the tile's last product, and for the high half the next tile's first.
    So no result needs registers of its own. Past the last tile, a product of stale data is dropped.
    """
    full = ring[3]
    zeros = zero_half(ring, SHARE, False)
    product = warpgroup_mma_wait(0, deps=[start_product(ring, stage, zeros, FIRST, 0)])
    while tile[0] + FIRST < tile[1]:
        start, end, tile_n = tile
        rows = rows_to_store(destinations, start + FIRST, end, SHARE, FP8_BLOCK, False)
        low = zeros
        high = zeros
        factors = load_factors(scaling, stage, low, FIRST)
        for _ in range(STEPS - 1):
            low = add_and_await(low, product, factors[0], full, stage, phase)
            product = warpgroup_mma_wait(0, deps=[start_product(ring, stage, product, FIRST, 1)])
            stage, phase = _next_stage(ring, stage, phase)
            high = add_and_await(high, product, factors[1], full, stage, phase)
            started = start_product(ring, stage, product, FIRST, 0)
            factors = load_factors(scaling, stage, low, FIRST)
            product = warpgroup_mma_wait(0, deps=[started])
        low = add_and_await(low, product, factors[0], full, stage, phase)
        started = start_product(ring, stage, product, FIRST, 1)
        store_half(low, c, rows, 2 * tile_n, OUTPUT)
        product = warpgroup_mma_wait(0, deps=[started])
        stage, phase = _next_stage(ring, stage, phase)
        high = add_and_await(high, product, factors[1], full, stage, phase)
        tile = receive(notes, full, stage, phase)
        started = start_product(ring, stage, product, FIRST, 0)
        store_half(high, c, rows, 2 * tile_n + 1, OUTPUT)
        product = warpgroup_mma_wait(0, deps=[started])
    return tile, stage, phase


@gluon.jit
def consume_scaled(
    c, c_scale, destinations, progress, ring, notes, scaling, SECOND: gl.constexpr,
    K: gl.constexpr, OUTPUT: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """SECOND says which of the two this is. `progress` is empty unless it is to report its rows."""
    STEPS: gl.constexpr = K // FP8_BLOCK
    ROWS: gl.constexpr = ring[0].shape[1] // 2
    FIRST: gl.constexpr = ROWS if SECOND else 0
    SWAP: gl.constexpr = ROWS < SHARE
    full = ring[3]
    stage = 0
    phase = 0
    tile = receive(notes, full, stage, phase)
    while tile[0] < tile[1]:
        start, end, tile_n = tile[0] + FIRST, tile[1], tile[2]
        if start >= end:
            for _ in range(STEPS):
                mbarrier.wait(full.index(stage), phase)
                stage, phase = _next_stage(ring, stage, phase)
            tile = receive(notes, full, stage, phase)
        elif OVERLAP:
            tile, stage, phase = _overlapped_tiles(
                c, destinations, ring, notes, scaling, tile, stage, phase, FIRST, STEPS, OUTPUT
            )
        else:
            rows = rows_to_store(destinations, start, end, ROWS, FP8_BLOCK, SWAP)
            if SWAP:
                low, high, stage, phase = _swapped_sums(
                    ring, scaling, stage, phase, FIRST, ROWS, STEPS
                )
            else:
                low, high, stage, phase = _wide_sums(ring, scaling, stage, phase, FIRST, STEPS)
            store_halves(low, high, c, c_scale, rows, tile_n, OUTPUT, SWAP)
            if len(progress) > 0:
                report_early_rows(progress, start, gl.minimum(start + ROWS, end))
            tile = receive(notes, full, stage, phase)
