"""The Hopper GEMM's two FP8 consumers: one scales its product while the other multiplies."""

from moetune.kernels.jit.common import FP8_BLOCK
from moetune.kernels.jit.epilogue import rows_to_store, store_halves
from moetune.kernels.jit.multiply import accumulator, multiply
from moetune.kernels.jit.ring import SHARE, advance, receive, regroup, release, rows_of
from moetune.kernels.triton_api import (
    gl,
    gluon,
    mbarrier,
    reinterpret,
    sync_warps,
    warpgroup_mma_wait,
)


@gluon.jit
def _weight_scale(weight_scales, stage, HALF: gl.constexpr):
    """A stage holds many copies of each. The two in its middle are read with one instruction."""
    COPIES: gl.constexpr = weight_scales.shape[1]
    SHAPE: gl.constexpr = [weight_scales.shape[0] * COPIES, 1]
    each = reinterpret(weight_scales, gl.float32, SHAPE, weight_scales.layout)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.max(each.index(stage * COPIES + COPIES // 2 - 1 + HALF).load(layout), 0)


@gluon.jit
def _scaled_halves(ring, scaling, stage, phase, FIRST: gl.constexpr, K: gl.constexpr):
    """The products with both halves of the weights. Each half of a step has one scale."""
    head, tail, weights, full, empty = ring
    row_scales, weight_scales = scaling[2], scaling[3]
    halves = regroup(weights, weights.shape[1] // 2)
    low = accumulator(SHARE, halves.shape[1], False, 8)
    high = low
    product = low
    by_row: gl.constexpr = gl.SliceLayout(1, low.type.layout)
    for _ in range(0, K, head.shape[2]):
        # No proxy fence follows. The tensor cores would idle through it, and Triton's own pipelines
        # multiply copied rows without one too.
        mbarrier.wait(full.index(stage), phase)
        x = rows_of(head, tail, stage, FIRST, SHARE)
        issued = multiply(x, halves.index(2 * stage), product, False)
        sync_warps()  # or the loads below would be moved up, and stall the product halfway
        scale = row_scales.index(stage).slice(FIRST, SHARE).load(by_row)
        low_scale = scale * _weight_scale(weight_scales, stage, 0)
        high_scale = scale * _weight_scale(weight_scales, stage, 1)
        product = warpgroup_mma_wait(0, deps=[issued])
        low += product * low_scale[:, None]
        # The next two lines do no work: they stop the compilers from moving the sum above past the
        # next product, which would then need registers of its own, so that the sums would spill.
        low = gl.inline_asm_elementwise("", "=f,0", [low], gl.float32, is_pure=False, pack=1)
        mbarrier.wait(full.index(stage), phase)
        issued = multiply(x, halves.index(2 * stage + 1), product, False)
        product = warpgroup_mma_wait(0, deps=[issued])
        stage, phase = advance(stage, phase, full.shape[0])
        release(empty, stage, True)
        high += product * high_scale[:, None]
    return low, high, stage, phase


@gluon.jit
def consume_scaled(
    c, c_scale, destinations, ring, notes, scaling, FIRST: gl.constexpr,
    K: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Block FP8: each tile's SHARE rows from FIRST on."""
    head, _, _, full, empty = ring
    stage = 0
    phase = 0
    start, end, tile_n = receive(notes, full, stage, phase)
    while start < end:
        if start + FIRST < end:
            rows = rows_to_store(destinations, start + FIRST, end, SHARE, FP8_BLOCK, False)
            low, high, stage, phase = _scaled_halves(ring, scaling, stage, phase, FIRST, K)
            store_halves(low, high, c, c_scale, rows, tile_n, OUTPUT, False)
        else:
            for _step in range(0, K, head.shape[2]):
                mbarrier.wait(full.index(stage), phase)
                stage, phase = advance(stage, phase, full.shape[0])
                release(empty, stage, True)
        start, end, tile_n = receive(notes, full, stage, phase)
