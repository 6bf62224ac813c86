"""The matrix instructions of the Hopper GEMM's consumers."""

from moetune.kernels.triton_api import fence_async_shared, gl, gluon, mbarrier, warpgroup_mma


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
