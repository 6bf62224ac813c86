"""A step of a block FP8 tile: a product with each half of the weights, and its scales."""

from moetune.kernels.jit.multiply import accumulator, multiply
from moetune.kernels.jit.ring import regroup, rows_of
from moetune.kernels.triton_api import gl, gluon, mbarrier, reinterpret, sync_warps


@gluon.jit
def zero_half(ring, ROWS: gl.constexpr, SWAP: gl.constexpr):
    return accumulator(ROWS, ring[2].shape[1] // 2, SWAP, 8)


@gluon.jit
def start_product(
    ring, stage, into, FIRST: gl.constexpr, HALF: gl.constexpr, SWAP: gl.constexpr = False
):
    """Multiply the rows from FIRST on by one half. The product replaces `into`.

    No proxy fence comes first. The tensor cores would idle through it, and Triton's own pipelines
    multiply copied rows without one too.
    """
    head, tail, weights = ring[:3]
    x = rows_of(head, tail, stage, FIRST, into.shape[1 if SWAP else 0])
    halves = regroup(weights, weights.shape[1] // 2)
    return multiply(x, halves.index(2 * stage + HALF), into, False, SWAP)


@gluon.jit
def _weight_scale(weight_scales, stage, HALF: gl.constexpr):
    """A stage holds many copies of each. The two in its middle are read with one instruction."""
    COPIES: gl.constexpr = weight_scales.shape[1]
    SHAPE: gl.constexpr = [weight_scales.shape[0] * COPIES, 1]
    each = reinterpret(weight_scales, gl.float32, SHAPE, weight_scales.layout)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.max(each.index(stage * COPIES + COPIES // 2 - 1 + HALF).load(layout), 0)


@gluon.jit
def load_factors(scaling, stage, like, FIRST: gl.constexpr, SWAP: gl.constexpr = False):
    """For each half, the rows' scales times its own, laid out to suit the product `like`."""
    row_scales, weight_scales = scaling[2], scaling[3]
    by_row: gl.constexpr = gl.SliceLayout(0 if SWAP else 1, like.type.layout)
    sync_warps()  # or the loads below would be moved up, and stall a product halfway
    rows = row_scales.index(stage).slice(FIRST, like.shape[1 if SWAP else 0]).load(by_row)
    low = rows * _weight_scale(weight_scales, stage, 0)
    return low, rows * _weight_scale(weight_scales, stage, 1)


@gluon.jit
def add_and_await(sums, product, factor, full, stage, phase):
    """Add a scaled product to the sums, and wait until the stage is full.

    If the sum were moved past the next product, that would need registers of its own, and the sums
    would spill. The empty instruction stops one compiler from moving it, and the wait the other.
    """
    sums += product * factor[:, None]
    sums = gl.inline_asm_elementwise("", "=f,0", [sums], gl.float32, is_pure=False, pack=1)
    mbarrier.wait(full.index(stage), phase)
    return sums
