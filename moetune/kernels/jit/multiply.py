"""The matrix instructions of the Hopper GEMM's consumers."""

from moetune.kernels.jit.ring import UNIT, advance, main_rows, release, rows_of
from moetune.kernels.triton_api import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)


@gluon.jit
def accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWAP: gl.constexpr, BITS: gl.constexpr):
    SHAPE: gl.constexpr = [COLUMNS, ROWS] if SWAP else [ROWS, COLUMNS]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, SHAPE[1], 256 // BITS]
    )
    return gl.zeros(SHAPE, gl.float32, layout)


@gluon.jit
def multiply(x, w, acc, started, SWAP: gl.constexpr = False, K_MAJOR: gl.constexpr = True):
    if SWAP:
        first, second = w if K_MAJOR else w.permute((1, 0)), x.permute((1, 0))
    else:
        first, second = x, w.permute((1, 0)) if K_MAJOR else w
    return warpgroup_mma(first, second, acc, use_acc=started, is_async=True)


@gluon.jit
def await_stage(full, stage, phase, GATHERED: gl.constexpr):
    mbarrier.wait(full.index(stage), phase)
    if GATHERED:
        # Gathered rows were written by ordinary copies, which tensor cores do not see yet.
        fence_async_shared()


@gluon.jit
def new_sums(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWAP: gl.constexpr, BITS: gl.constexpr):
    """A tile's accumulators: one for a power of two of rows, and a swapped one for a unit more."""
    if main_rows(ROWS) < ROWS:
        return accumulator(ROWS - UNIT, COLUMNS, SWAP, BITS), accumulator(UNIT, COLUMNS, True, BITS)
    else:
        return (accumulator(ROWS, COLUMNS, SWAP, BITS),)


@gluon.jit
def await_sums(sums, IN_FLIGHT: gl.constexpr):
    if len(sums) > 1:
        return warpgroup_mma_wait(IN_FLIGHT, deps=sums)
    else:
        return (warpgroup_mma_wait(IN_FLIGHT, deps=sums),)


@gluon.jit
def multiply_stage(
    ring, sums, stage, phase, step,
    SWAP: gl.constexpr, K_MAJOR: gl.constexpr, GATHERED: gl.constexpr,
):  # fmt: skip
    """One step of a tile. Gives the sums, and the next stage and its phase."""
    head, tail, weights, full, empty = ring
    MAIN: gl.constexpr = sums[0].shape[1 if SWAP else 0]
    await_stage(full, stage, phase, GATHERED)
    x, w = rows_of(head, tail, stage, 0, MAIN), weights.index(stage)
    issued = (multiply(x, w, sums[0], step > 0, SWAP, K_MAJOR),)
    if len(sums) > 1:
        x = rows_of(head, tail, stage, MAIN, UNIT)
        issued = (issued[0], multiply(x, w, sums[1], step > 0, True, K_MAJOR))
    # This step stays in flight; once the one before it has ended, that one's stage is free.
    sums = await_sums(issued, len(issued))
    release(empty, stage, step > 0)
    stage, phase = advance(stage, phase, full.shape[0])
    return sums, stage, phase
