"""The ring of shared-memory stages between the Hopper GEMM's producer and its consumers.

A ring is (head, tail, weights, full, empty): each stage's rows in two blocks, its weights, and the
barriers that pass it back and forth. Beside it, `notes` holds the tile that begins at each stage.
"""

from moetune.kernels.triton_api import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    sync_warps,
)

UNIT = gl.constexpr(32)  # rows
SHARE = gl.constexpr(64)  # rows of each FP8 consumer
COPIERS = gl.constexpr(128)  # threads of a producer that copies rows itself
ROW_BYTES = gl.constexpr(128)  # of one step along K
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def main_rows(rows):
    """The power of two that a block or an accumulator takes of a tile's rows. A unit may follow."""
    return 1 << (rows.bit_length() - 1)


@gluon.jit
def new_ring(
    b, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr, K_MAJOR: gl.constexpr,
    FILLERS: gl.constexpr, READERS: gl.constexpr,
):  # fmt: skip
    """A ring for the weights that b describes, and its notes.

    FILLERS and READERS count the arrivals that make a stage full and empty.
    """
    BLOCK_K: gl.constexpr = 8 * ROW_BYTES // b.dtype.primitive_bitwidth
    HEAD: gl.constexpr = main_rows(BLOCK_M)
    STORED: gl.constexpr = [BLOCK_N, BLOCK_K] if K_MAJOR else [BLOCK_K, BLOCK_N]
    weights = gl.allocate_shared_memory(b.dtype, [STAGES, STORED[0], STORED[1]], b.layout)
    head = gl.allocate_shared_memory(b.dtype, [STAGES, HEAD, BLOCK_K], b.layout)
    if BLOCK_M > HEAD:
        tail = gl.allocate_shared_memory(b.dtype, [STAGES, UNIT, BLOCK_K], b.layout)
    else:
        tail = head
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    notes = gl.allocate_shared_memory(gl.int32, [3 * STAGES, 1], PLAIN)
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=FILLERS)
        mbarrier.init(empty.index(stage), count=READERS)
    fence_async_shared()
    return (head, tail, weights, full, empty), notes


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
