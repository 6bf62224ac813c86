"""The consumers of the Hopper GEMM, which multiply the ring's stages.

A 16-bit tile picks the smallest mix of matrix instructions that covers its rows, in units of 32,
so an expert with 130 rows costs 160 rows of arithmetic and not 256. An FP8 tile has two consumers
of 64 rows each: one scales and adds its product while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moetune.kernels.jit.epilogue import store_halves, store_tile
from moetune.kernels.jit.ring import UNIT, advance, receive, regroup, release, rows_of

SHARE = gl.constexpr(64)  # rows of each FP8 consumer


@gluon.jit
def _accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWAP: gl.constexpr, BITS: gl.constexpr):
    SHAPE: gl.constexpr = [COLUMNS, ROWS] if SWAP else [ROWS, COLUMNS]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, SHAPE[1], 256 // BITS]
    )
    return gl.zeros(SHAPE, gl.float32, layout)


@gluon.jit
def _multiply(x, w, acc, started, SWAP: gl.constexpr = False, K_MAJOR: gl.constexpr = True):
    if SWAP:
        first, second = w if K_MAJOR else w.permute((1, 0)), x.permute((1, 0))
    else:
        first, second = x, w.permute((1, 0)) if K_MAJOR else w
    return warpgroup_mma(first, second, acc, use_acc=started, is_async=True)


@gluon.jit
def _await_stage(full, stage, phase, GATHERED: gl.constexpr):
    mbarrier.wait(full.index(stage), phase)
    if GATHERED:
        # Gathered rows were written by ordinary copies, which tensor cores do not see yet.
        fence_async_shared()


@gluon.jit
def _consume_tile(
    c, start, end, tile_n, ring, stage, phase, ROWS: gl.constexpr, K: gl.constexpr,
    GATHERED: gl.constexpr, OUTPUT: gl.constexpr, SWAP: gl.constexpr, K_MAJOR: gl.constexpr,
):  # fmt: skip
    """Multiply and store ROWS rows: a power of two, and perhaps one more unit."""
    head, tail, weights, full, empty = ring
    BLOCK_N: gl.constexpr = weights.shape[1 if K_MAJOR else 2]
    EXTRA: gl.constexpr = ROWS & (ROWS - 1) != 0
    MAIN: gl.constexpr = ROWS - UNIT if EXTRA else ROWS
    # Unswapped, every warp needs 16 rows of its own.
    SWAP_MAIN: gl.constexpr = SWAP or MAIN < BLOCK_N // 2
    acc = _accumulator(MAIN, BLOCK_N, SWAP_MAIN, 16)
    if EXTRA:
        extra = _accumulator(UNIT, BLOCK_N, True, 16)
    for k in range(0, K, head.shape[2]):
        _await_stage(full, stage, phase, GATHERED)
        w = weights.index(stage)
        issued = _multiply(rows_of(head, tail, stage, 0, MAIN), w, acc, k > 0, SWAP_MAIN, K_MAJOR)
        # This step stays in flight; once the one before it has ended, that one's stage is free.
        if EXTRA:
            also = _multiply(rows_of(head, tail, stage, MAIN, UNIT), w, extra, k > 0, True, K_MAJOR)
            acc, extra = warpgroup_mma_wait(2, deps=[issued, also])
        else:
            acc = warpgroup_mma_wait(1, deps=[issued])
        release(empty, stage, k > 0)
        stage, phase = advance(stage, phase, full.shape[0])
    if EXTRA:
        acc, extra = warpgroup_mma_wait(0, deps=[acc, extra])
    else:
        acc = warpgroup_mma_wait(0, deps=[acc])
    release(empty, stage, True)
    if EXTRA:
        store_tile(extra, c, (start + MAIN, end, tile_n), OUTPUT, True)
    store_tile(acc, c, (start, end, tile_n), OUTPUT, SWAP_MAIN)
    return stage, phase


@gluon.jit
def consume(
    c, ring, notes, K: gl.constexpr, GATHERED: gl.constexpr, OUTPUT: gl.constexpr,
    BLOCK_M: gl.constexpr, SWAP: gl.constexpr, K_MAJOR: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 0
    start, end, tile_n = receive(notes, ring[3], stage, phase)
    while start < end:
        # Only the three largest sizes get code of their own: each costs compile time.
        units = gl.maximum(gl.cdiv(end - start, UNIT), BLOCK_M // UNIT - 2)
        for size in gl.static_range(max(BLOCK_M // UNIT - 2, 1), BLOCK_M // UNIT + 1):
            if units == size:
                stage, phase = _consume_tile(
                    c, start, end, tile_n, ring, stage, phase, size * UNIT,
                    K, GATHERED, OUTPUT, SWAP, K_MAJOR,
                )  # fmt: skip
        start, end, tile_n = receive(notes, ring[3], stage, phase)


@gluon.jit
def _scaled_halves(
    ring, scaling, stage, phase, FIRST: gl.constexpr, K: gl.constexpr, GATHERED: gl.constexpr
):
    """The products with both halves of the weights. Each half of a step has one scale."""
    head, tail, weights, full, empty = ring
    row_scales, weight_scales = scaling[2], scaling[3]
    halves = regroup(weights, weights.shape[1] // 2)
    low = _accumulator(SHARE, halves.shape[1], False, 8)
    high = low
    product = low
    by_row: gl.constexpr = gl.SliceLayout(1, low.type.layout)
    for _ in range(0, K, head.shape[2]):
        _await_stage(full, stage, phase, GATHERED)
        x = rows_of(head, tail, stage, FIRST, SHARE)
        issued = _multiply(x, halves.index(2 * stage), product, False)
        scale = row_scales.index(stage).slice(FIRST, SHARE).load(by_row)
        low_scale = scale * weight_scales.index(stage).slice(0, SHARE).load(by_row)
        high_scale = scale * weight_scales.index(stage).slice(SHARE, SHARE).load(by_row)
        product = warpgroup_mma_wait(0, deps=[issued])
        low += product * low_scale[:, None]
        # These two lines only hold the sum here. The compilers would otherwise move it past the
        # next product, which then needs registers of its own, and the sums would spill.
        low = gl.inline_asm_elementwise("", "=f,0", [low], gl.float32, is_pure=False, pack=1)
        mbarrier.wait(full.index(stage), phase)
        issued = _multiply(x, halves.index(2 * stage + 1), product, False)
        product = warpgroup_mma_wait(0, deps=[issued])
        stage, phase = advance(stage, phase, full.shape[0])
        release(empty, stage, True)
        high += product * high_scale[:, None]
    return low, high, stage, phase


@gluon.jit
def consume_scaled(
    c, c_scale, ring, notes, scaling, FIRST: gl.constexpr,
    K: gl.constexpr, GATHERED: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Block FP8: each tile's SHARE rows from FIRST on."""
    head, _, _, full, empty = ring
    stage = 0
    phase = 0
    start, end, tile_n = receive(notes, full, stage, phase)
    while start < end:
        if start + FIRST < end:
            low, high, stage, phase = _scaled_halves(
                ring, scaling, stage, phase, FIRST, K, GATHERED
            )
            store_halves(low, high, c, c_scale, (start + FIRST, end, tile_n), OUTPUT, False)
        else:
            for _step in range(0, K, head.shape[2]):
                mbarrier.wait(full.index(stage), phase)
                stage, phase = advance(stage, phase, full.shape[0])
                release(empty, stage, True)
        start, end, tile_n = receive(notes, full, stage, phase)
