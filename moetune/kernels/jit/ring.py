"""The ring of shared-memory stages between the Hopper GEMM's producer and its consumers.

A ring is (head, tail, weights, full, empty): each stage's rows in two blocks, its weights, and the
barriers that pass it back and forth. Beside it, `notes` holds the tile that begins at each stage.
"""

from moetune.kernels.triton_api import gl, gluon, mbarrier, reinterpret, sync_warps

UNIT = gl.constexpr(32)  # rows
SHARE = gl.constexpr(64)  # rows of each FP8 consumer
COPIERS = gl.constexpr(128)  # threads of a producer that copies rows or scales itself
ROW_BYTES = gl.constexpr(128)  # of one step along K


@gluon.jit
def post(notes, stage, start, end, tile_n):
    """Tell the consumers which tile begins at this stage. One with no rows ends their loop."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for field in gl.static_range(3):
        value = gl.full([1], (start, end, tile_n)[field], gl.int32, layout)
        notes.index(3 * stage + field).store(value)
    sync_warps()


@gluon.jit
def receive(notes, full, stage, phase):
    """Wait for the stage, and read the tile that `post` wrote for it."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    mbarrier.wait(full.index(stage), phase)
    start = gl.max(notes.index(3 * stage).load(layout), 0)
    end = gl.max(notes.index(3 * stage + 1).load(layout), 0)
    return start, end, gl.max(notes.index(3 * stage + 2).load(layout), 0)


@gluon.jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def release(empty, stage, pred):
    """Hand the stage before `stage` back to the producer, once these warps are all past it."""
    sync_warps()
    mbarrier.arrive(empty.index(gl.where(stage == 0, empty.shape[0], stage) - 1), pred=pred)


@gluon.jit
def regroup(blocks, ROWS: gl.constexpr):
    """The same memory as blocks of ROWS rows."""
    BLOCKS: gl.constexpr = blocks.shape[0] * blocks.shape[1] // ROWS
    return reinterpret(blocks, blocks.dtype, [BLOCKS, ROWS, blocks.shape[2]], blocks.layout)


@gluon.jit
def rows_of(head, tail, stage, FIRST: gl.constexpr, ROWS: gl.constexpr):
    """Rows of one stage. Blocks are powers of two, so a stage of 160 rows is a head and a tail."""
    HEAD: gl.constexpr = head.shape[1]
    if FIRST == HEAD:
        return tail.index(stage)
    else:
        return regroup(head, ROWS).index(stage * (HEAD // ROWS) + FIRST // ROWS)
