"""A 16-bit Hopper GEMM for pairs of multiprocessors, which share one copy of each step's weights.

A program is a cluster of two, and each takes half of a tile's rows. All tiles cost the same, so
programs take them in fixed turns. Only Triton 3.9 and newer can compile this.
"""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.held import HELD_ROWS, hold, store_piece
from moetune.kernels.jit.multiply import multiply
from moetune.kernels.jit.ring import ROW_BYTES, advance, release
from moetune.kernels.jit.tiles import USED, locate, zero_unused
from moetune.kernels.triton_api import gl, gluon, mbarrier, tma_load, warpgroup_mma_wait

ROWS = gl.constexpr(2 * HELD_ROWS.value)
COLUMNS = gl.constexpr(256)
STEP = gl.constexpr(ROW_BYTES.value // 2)


@gluon.jit
def _produce(
    a, b, expert_rows, tiles, count, ring,
    TILES_N: gl.constexpr, STEPS: gl.constexpr, K_MAJOR: gl.constexpr,
):  # fmt: skip
    rows, weights, full, empty, both_empty = ring
    stage = 0
    phase = 1
    for number in range(gl.program_id(0), count, gl.num_programs(0)):
        expert, start, _, tile_n = locate(tiles, number, 0, None, TILES_N)
        first_row, column = expert * expert_rows, tile_n * COLUMNS
        for step in range(STEPS):
            k, ready = step * STEP, full.index(stage)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(ready, (HELD_ROWS + COLUMNS) * ROW_BYTES)
            tma_load(a, [start, k], ready, rows.index(stage))
            # Only the first of the pair waits here, and only it copies the weights, to both.
            mbarrier.wait(both_empty.index(stage), phase)
            corner = [first_row + column, k] if K_MAJOR else [first_row + k, column]
            tma_load(b, corner, ready, weights.index(stage), multicast=True)
            stage, phase = advance(stage, phase, full.shape[0])


@gluon.jit
def _release(ring, stage, pred):
    release(ring[3], stage, pred)
    release(ring[4], stage, pred)


@gluon.jit
def _consume(
    c, tiles, count, ring,
    TILES_N: gl.constexpr, STEPS: gl.constexpr, K_MAJOR: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Each tile's result is stored while the next is multiplied, as held.py describes."""
    rows, weights, full = ring[:3]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16], cga_layout=[[1, 0]]
    )
    zeros = gl.zeros([ROWS, COLUMNS], gl.float32, layout)
    stage = 0
    phase = 0
    held, last = hold(zeros, c.dtype.element_ty), (stage, stage, stage)  # an empty tile
    for number in range(gl.program_id(0), count, gl.num_programs(0)):
        tile = locate(tiles, number, 0, None, TILES_N)[1:]
        sums = zeros
        for step in range(STEPS):
            mbarrier.wait(full.index(stage), phase)
            x, w = rows.index(stage), weights.index(stage)
            sums = warpgroup_mma_wait(1, deps=[multiply(x, w, sums, step > 0, False, K_MAJOR)])
            _release(ring, stage, step > 0)
            stage, phase = advance(stage, phase, full.shape[0])
            for piece in gl.static_range(len(held)):
                if step == piece * STEPS // len(held):
                    store_piece(held[piece], c, last, piece, COLUMNS, OUTPUT)
        sums = warpgroup_mma_wait(0, deps=[sums])
        _release(ring, stage, True)
        held, last = hold(sums, c.dtype.element_ty), tile
    for piece in gl.static_range(len(held)):
        store_piece(held[piece], c, last, piece, COLUMNS, OUTPUT)


@gluon.jit(do_not_specialize=["rows"])
def clustered_gemm(
    a, b, c, tiles, rows, expert_rows,
    N: gl.constexpr, K: gl.constexpr, EVICTION: gl.constexpr, STAGES: gl.constexpr,
    K_MAJOR: gl.constexpr, ZEROES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As `specialized_gemm`, for rows that a descriptor loads, with no activation or terms."""
    TILES_N: gl.constexpr = (N + COLUMNS - 1) // COLUMNS
    STEPS: gl.constexpr = (K + STEP - 1) // STEP
    OUTPUT: gl.constexpr = (N, "none", False, EVICTION)
    ring = (
        gl.allocate_shared_memory(a.dtype, [STAGES, ROWS, STEP], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES, b.block_shape[0], b.block_shape[1]], b.layout),
        mbarrier.allocate_mbarrier(STAGES),
        mbarrier.allocate_mbarrier(STAGES),
        mbarrier.allocate_mbarrier(STAGES, two_ctas=True),
    )
    for stage in gl.static_range(STAGES):
        for barriers in gl.static_range(2, 5):
            mbarrier.init(ring[barriers].index(stage), count=1)
    await_inputs(PDL)
    count = gl.load(tiles) * TILES_N
    if ZEROES:
        layout: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0], [[1]])
        zero_unused(c, gl.load(tiles + USED), rows, gl.arange(0, 2048, layout), N)
    gl.warp_specialize(
        [
            (_consume, (c, tiles, count, ring, TILES_N, STEPS, K_MAJOR, OUTPUT)),
            (_produce, (a, b, expert_rows, tiles, count, ring, TILES_N, STEPS, K_MAJOR)),
        ],
        [1],
        [24],  # which leaves the consumers 240 registers
    )
