"""`grouped_outer` on Hopper, with producer and consumer warps.

A tile sums only one expert's rows, so it is short and its store is much of its time. Its result
therefore waits in registers, and leaves through shared memory while the next tile is multiplied.

Steps are counted back from a group's end, so the first is the partial one. Its rows before the
group's start are zeros on both sides. For `b` that is the copy engine's work: its descriptor has an
axis for the group's start and one for the row within the group, where these rows are negative.
"""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.epilogue import halves
from moetune.kernels.jit.multiply import accumulator, await_stage
from moetune.kernels.jit.pairs import from_pairs, to_pairs
from moetune.kernels.jit.ring import COPIERS, advance, release
from moetune.kernels.jit.training.outer import corner
from moetune.kernels.triton_api import (
    arrive_after_loads,
    async_load,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    sync_warps,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

_PIECE_STEPS = gl.constexpr(3)  # from the store of one half of a result to that of the other


@gluon.jit
def _rows(offsets, tile, tiles, SIZES: gl.constexpr, BLOCK_K: gl.constexpr):
    """Where a tile's first step, its group and its group's end lie. An idle group has one step."""
    group, _, _ = corner(gl.minimum(tile, tiles - 1), SIZES[0], SIZES[1], SIZES[2], SIZES[3])
    start = gl.load(offsets + group).to(gl.int32)
    end = gl.load(offsets + group + 1).to(gl.int32)
    return end - gl.maximum(gl.cdiv(end - start, BLOCK_K), 1) * BLOCK_K, start, end


@gluon.jit
def _routes(order, row, start):
    """Each row's route, and -1 for one before the group."""
    if order is None:
        return gl.where(row >= start, row, -1)
    else:
        return gl.load(order + row, row >= start, -1)


@gluon.jit
def _as_block_of(buffer, described):
    return reinterpret(buffer, buffer.dtype, described.block_shape, described.layout)


@gluon.jit
def _produce(
    a, stride_a, b, offsets, order, tiles, ring, SIZES: gl.constexpr, TOP_K: gl.constexpr
):  # fmt: skip
    left, right, full, empty = ring
    M: gl.constexpr = SIZES[0]
    BLOCK_K: gl.constexpr = left.shape[1]
    BLOCK_M: gl.constexpr = left.shape[2]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    lane = gl.arange(0, BLOCK_K, gl.SliceLayout(1, layout))
    stage = 0
    phase = 1
    first, start, end = _rows(offsets, gl.program_id(0), tiles, SIZES, BLOCK_K)
    routes = _routes(order, first + lane, start)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        coming = _rows(offsets, tile + gl.num_programs(0), tiles, SIZES, BLOCK_K)
        _, first_m, first_n = corner(tile, SIZES[0], SIZES[1], SIZES[2], SIZES[3])
        m = first_m + gl.arange(0, BLOCK_M, gl.SliceLayout(0, layout))[None, :]
        for row in range(first, end, BLOCK_K):
            token = gl.maximum(routes, 0) // max(TOP_K, 1)
            pointers = a + token.to(gl.int64)[:, None] * stride_a + m
            live = (routes >= 0)[:, None]
            if M % BLOCK_M != 0:
                live = live & (m < M)
            # The next step's routes arrive while this one waits for its stage.
            ends = row + BLOCK_K == end
            ahead = gl.where(ends, coming[0], row + BLOCK_K)
            routes = _routes(order, ahead + lane, gl.where(ends, coming[1], start))
            mbarrier.wait(empty.index(stage), phase)
            ready = full.index(stage)
            mbarrier.expect(ready, 2 * BLOCK_K * right.shape[2])
            tma_load(b, [start, row - start, first_n], ready, _as_block_of(right.index(stage), b))
            async_load(left.index(stage), pointers, live)
            arrive_after_loads(ready, increment_count=False)
            stage, phase = advance(stage, phase, full.shape[0])
        first, start, end = coming


@gluon.jit
def _store_half(pairs, c, buffer, place, HALF: gl.constexpr, TRANSPOSED: gl.constexpr):
    values = from_pairs(pairs, c.dtype)
    group, m, n = place[0], place[1], place[2] + HALF * values.shape[1]
    tma_store_wait(0)
    sync_warps()
    buffer.store(values.permute(1, 0) if TRANSPOSED else values)
    fence_async_shared()
    sync_warps()
    tma_store(c, [group, n, m] if TRANSPOSED else [group, m, n], _as_block_of(buffer, c))


@gluon.jit
def _consume(c, offsets, tiles, ring, buffer, SIZES: gl.constexpr, TRANSPOSED: gl.constexpr):
    left, right, full, empty = ring
    BLOCK_K: gl.constexpr = left.shape[1]
    stage = 0
    phase = 0
    low, high = halves(accumulator(SIZES[2], SIZES[3], False, 16))
    low, high = to_pairs(low, c.dtype), to_pairs(high, c.dtype)
    place = corner(gl.program_id(0), SIZES[0], SIZES[1], SIZES[2], SIZES[3])
    first, _, end = _rows(offsets, gl.program_id(0), tiles, SIZES, BLOCK_K)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        steps = (end - first) // BLOCK_K
        first, _, end = _rows(offsets, tile + gl.num_programs(0), tiles, SIZES, BLOCK_K)
        holds = tile != gl.program_id(0)
        acc = accumulator(SIZES[2], SIZES[3], False, 16)
        for step in range(steps):
            await_stage(full, stage, phase, True)
            x, y = left.index(stage).permute((1, 0)), right.index(stage)
            issued = warpgroup_mma(x, y, acc, use_acc=step > 0, is_async=True)
            acc = warpgroup_mma_wait(1, deps=[issued])
            release(empty, stage, step > 0)
            stage, phase = advance(stage, phase, full.shape[0])
            if holds & (step == 0):
                _store_half(low, c, buffer, place, 0, TRANSPOSED)
            if holds & (step == gl.minimum(_PIECE_STEPS, steps - 1)):
                _store_half(high, c, buffer, place, 1, TRANSPOSED)
        acc = warpgroup_mma_wait(0, deps=[acc])
        release(empty, stage, True)
        first_half, second_half = halves(acc)
        low, high = to_pairs(first_half, c.dtype), to_pairs(second_half, c.dtype)
        place = corner(tile, SIZES[0], SIZES[1], SIZES[2], SIZES[3])
    _store_half(low, c, buffer, place, 0, TRANSPOSED)
    _store_half(high, c, buffer, place, 1, TRANSPOSED)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles"])
def specialized_outer(
    a, b, c, offsets, order, stride_a, tiles,
    M: gl.constexpr, N: gl.constexpr, TOP_K: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
    TRANSPOSED: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """c describes [G, M, N], or if TRANSPOSED [G, N, M]. There are no more programs than tiles."""
    SIZES: gl.constexpr = (M, N, BLOCK_M, BLOCK_N)
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    left = gl.allocate_shared_memory(b.dtype, [STAGES, BLOCK_K, BLOCK_M], layout)
    right = gl.allocate_shared_memory(b.dtype, [STAGES, BLOCK_K, BLOCK_N], layout)
    buffer = gl.allocate_shared_memory(b.dtype, [c.block_shape[1], c.block_shape[2]], layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        # One arrival for the tensor copy, and one for each thread that copies rows.
        mbarrier.init(full.index(stage), count=1 + COPIERS)
        mbarrier.init(empty.index(stage), count=1)
    fence_async_shared()
    await_inputs(PDL)
    ring = (left, right, full, empty)
    gl.warp_specialize(
        [
            (_consume, (c, offsets, tiles, ring, buffer, SIZES, TRANSPOSED)),
            (_produce, (a, stride_a, b, offsets, order, tiles, ring, SIZES, TOP_K)),
        ],
        [4],
        [56],
    )
