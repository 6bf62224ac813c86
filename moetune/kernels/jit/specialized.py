"""The Hopper grouped GEMM, with producer and consumer warps.

The producer fills a ring of shared-memory stages and runs ahead into the next tile while the
consumers store the last one. Each tile picks the smallest mix of matrix instructions that covers
its rows, in units of 32, so an expert with 130 rows costs 160 rows of arithmetic and not 256.
Programs claim tiles from a counter: under a fixed assignment they drift apart, and tiles of one
expert then read its weights from memory separately.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moetune.kernels.jit.common import activate, await_inputs, load_tile, split_tile

UNIT = gl.constexpr(32)
BLOCK_K = gl.constexpr(64)
GATHER_WARPS = gl.constexpr(4)
SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
# Triton 3.6 calls it thread_barrier.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def _fetch_tile(tiles, tile, tiles_m, TILES_N: gl.constexpr, EXPERT_WEIGHTS: gl.constexpr):
    """A tile's entry. Past the end it is the last one's, which nobody uses."""
    tile = gl.minimum(tile, tiles_m * TILES_N - 1)
    tile_m, tile_n = split_tile(tile, tiles_m, TILES_N, EXPERT_WEIGHTS)
    expert, start, end = load_tile(tiles, tile_m)
    return expert, start, end, tile_n


@gluon.jit
def _post(notes, stage, start, end, tile_n):
    """Tell the consumers which tile begins at this stage. One with no rows ends their loop."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for field in gl.static_range(3):
        value = gl.full([1], (start, end, tile_n)[field], gl.int32, layout)
        notes.index(3 * stage + field).store(value)
    sync_warps()


@gluon.jit
def _receive(notes, full, stage, phase):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    mbarrier.wait(full.index(stage), phase)
    start = gl.max(notes.index(3 * stage).load(layout), 0)
    end = gl.max(notes.index(3 * stage + 1).load(layout), 0)
    return start, end, gl.max(notes.index(3 * stage + 2).load(layout), 0)


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _release(empty, stage, pred):
    """Hand the stage before `stage` back to the producer, once all consumer warps are past it."""
    sync_warps()
    mbarrier.arrive(empty.index(gl.where(stage == 0, empty.shape[0], stage) - 1), pred=pred)


@gluon.jit
def _regroup(ring, ROWS: gl.constexpr):
    """The same memory as blocks of ROWS rows."""
    BLOCKS: gl.constexpr = ring.shape[0] * ring.shape[1] // ROWS
    return ring._reinterpret(ring.dtype, [BLOCKS, ROWS, BLOCK_K], ring.layout)


@gluon.jit
def _rows(head, tail, stage, FIRST: gl.constexpr, ROWS: gl.constexpr):
    """Rows of one stage. Blocks are powers of two, so a stage of 160 rows is a head and a tail."""
    HEAD: gl.constexpr = head.shape[1]
    if FIRST == HEAD:
        return tail.index(stage)
    else:
        return _regroup(head, ROWS).index(stage * (HEAD // ROWS) + FIRST // ROWS)


@gluon.jit
def _row_pointers(a, stride_a, order, start, end, ROWS: gl.constexpr, TOP_K: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [GATHER_WARPS, 1], [1, 0])
    row = start + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, layout))[None, :]
    token = gl.load(order + row, mask=row < end, other=0) // TOP_K
    return a + token.to(gl.int64)[:, None] * stride_a + k, (row < end)[:, None]


@gluon.jit
def _produce(
    a, stride_a, order, b, expert_rows, tiles, tiles_m, ring, notes,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr, GATED: gl.constexpr,
    BLOCK_M: gl.constexpr, TILES_N: gl.constexpr,
):  # fmt: skip
    head, tail, weights, full, empty = ring
    STAGES: gl.constexpr = weights.shape[0]
    HALF: gl.constexpr = weights.shape[1] // 2
    HEAD: gl.constexpr = head.shape[1]
    WEIGHT_BYTES: gl.constexpr = 2 * HALF * BLOCK_K * 2
    EXPERT_WEIGHTS: gl.constexpr = N * K * (2 if GATED else 1)
    # Late, so that tiles start in the order of their numbers, but in time to hide the latency.
    CLAIM_AT: gl.constexpr = max((K - 1) // BLOCK_K - 2, 0) * BLOCK_K
    halves = _regroup(weights, HALF)
    stage = 0
    phase = 1
    tile = gl.program_id(0)
    upcoming = _fetch_tile(tiles, tile, tiles_m, TILES_N, EXPERT_WEIGHTS)
    while tile < tiles_m * TILES_N:
        expert, start, end, tile_n = upcoming
        b_row = expert * expert_rows + tile_n * (HALF if GATED else 2 * HALF)
        units = gl.cdiv(end - start, UNIT)
        if TOP_K > 0:
            head_from, head_live = _row_pointers(a, stride_a, order, start, end, HEAD, TOP_K)
            tail_from, tail_live = _row_pointers(a, stride_a, order, start + HEAD, end, UNIT, TOP_K)
        for k in range(0, K, BLOCK_K):
            mbarrier.wait(empty.index(stage), phase)
            if k == 0:
                _post(notes, stage, start, end, tile_n)
            ready = full.index(stage)
            if TOP_K > 0:
                mbarrier.expect(ready, WEIGHT_BYTES)
            else:
                for unit in gl.static_range(1, BLOCK_M // UNIT + 1):
                    mbarrier.expect(ready, WEIGHT_BYTES + unit * UNIT * BLOCK_K * 2, units == unit)
            tma.async_copy_global_to_shared(b, [b_row, k], ready, halves.index(2 * stage))
            second = b_row + (N if GATED else HALF)
            tma.async_copy_global_to_shared(b, [second, k], ready, halves.index(2 * stage + 1))
            if TOP_K > 0:
                async_copy.async_copy_global_to_shared(head.index(stage), head_from + k, head_live)
                if BLOCK_M > HEAD and end - start > HEAD:
                    async_copy.async_copy_global_to_shared(
                        tail.index(stage), tail_from + k, tail_live
                    )
                async_copy.mbarrier_arrive(ready, increment_count=False)
            else:
                for unit in gl.static_range(BLOCK_M // UNIT):
                    block = _rows(head, tail, stage, unit * UNIT, UNIT)
                    corner = [start + unit * UNIT, k]
                    tma.async_copy_global_to_shared(a, corner, ready, block, unit < units)
            stage, phase = _advance(stage, phase, STAGES)
            if k == CLAIM_AT:
                tile = gl.num_programs(0) + gl.atomic_add(tiles + 1, 1, sem="relaxed")
                upcoming = _fetch_tile(tiles, tile, tiles_m, TILES_N, EXPERT_WEIGHTS)
    mbarrier.wait(empty.index(stage), phase)
    _post(notes, stage, 0, 0, 0)
    mbarrier.arrive(full.index(stage))
    if TOP_K > 0:
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _accumulator(ROWS: gl.constexpr, BLOCK_N: gl.constexpr, SWAP: gl.constexpr):
    SHAPE: gl.constexpr = [BLOCK_N, ROWS] if SWAP else [ROWS, BLOCK_N]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [BLOCK_N // 32, 1], [16, ROWS if SWAP else BLOCK_N, 16]
    )
    return gl.zeros(SHAPE, gl.float32, layout)


@gluon.jit
def _multiply(x, w, acc, started, SWAP: gl.constexpr):
    if SWAP:
        return warpgroup_mma(w, x.permute((1, 0)), acc, use_acc=started, is_async=True)
    else:
        return warpgroup_mma(x, w.permute((1, 0)), acc, use_acc=started, is_async=True)


@gluon.constexpr_function
def _store_layout(rows, columns, swapped):
    """Eight neighbouring columns per thread, so that each store moves 16 bytes."""
    warps = columns // 16
    if swapped:
        return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])
    # Each warp keeps its 16 rows, so the exchange needs neither shared memory nor a barrier.
    by_warp = [[16 << bit, 0] for bit in range(warps.bit_length() - 1)]
    by_register = [[0, 1], [0, 2], [0, 4], [8, 0]]
    by_register += [[0, 1 << bit] for bit in range(5, columns.bit_length() - 1)]
    by_register += [[1 << bit, 0] for bit in range(4 + len(by_warp), rows.bit_length() - 1)]
    by_lane = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(by_register, by_lane, by_warp, [], [rows, columns])


@gluon.jit
def _store_half(values, c, start, end, column, N: gl.constexpr, SWAP: gl.constexpr):
    ROWS: gl.constexpr = values.shape[0]
    HALF: gl.constexpr = values.shape[1]
    layout: gl.constexpr = _store_layout(ROWS, HALF, SWAP)
    values = gl.convert_layout(values.to(c.dtype.element_ty), layout)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    n = gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    live = row < end - start
    if N % (2 * HALF) != 0:
        live = live & (column + n < N)
    gl.store(c + (start.to(gl.int64) * N + column) + (row * N + n), values, mask=live)


@gluon.jit
def _store(
    acc, c, start, end, tile_n,
    N: gl.constexpr, ACTIVATION: gl.constexpr, GATED: gl.constexpr, SWAP: gl.constexpr,
):  # fmt: skip
    result = acc.permute(1, 0) if SWAP else acc
    HALF: gl.constexpr = result.shape[1] // 2
    low, high = result.reshape(result.shape[0], 2, HALF).permute(0, 2, 1).split()
    low = activate(low, ACTIVATION, True)
    if GATED:
        _store_half(low * high, c, start, end, tile_n * HALF, N, SWAP)
    else:
        _store_half(low, c, start, end, 2 * tile_n * HALF, N, SWAP)
        high = activate(high, ACTIVATION, True)
        _store_half(high, c, start, end, (2 * tile_n + 1) * HALF, N, SWAP)


@gluon.jit
def _consume_tile(
    c, start, end, tile_n, ring, stage, phase, ROWS: gl.constexpr,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, SWAP: gl.constexpr,
):  # fmt: skip
    """Multiply and store ROWS rows: a power of two, and perhaps one more unit."""
    head, tail, weights, full, empty = ring
    STAGES: gl.constexpr = weights.shape[0]
    BLOCK_N: gl.constexpr = weights.shape[1]
    EXTRA: gl.constexpr = ROWS & (ROWS - 1) != 0
    MAIN: gl.constexpr = ROWS - UNIT if EXTRA else ROWS
    # Unswapped, every warp needs 16 rows of its own.
    SWAP_MAIN: gl.constexpr = SWAP or MAIN < BLOCK_N // 2
    acc = _accumulator(MAIN, BLOCK_N, SWAP_MAIN)
    if EXTRA:
        extra = _accumulator(UNIT, BLOCK_N, True)
    for k in range(0, K, BLOCK_K):
        mbarrier.wait(full.index(stage), phase)
        if TOP_K > 0:
            # Gathered rows were written by ordinary copies, which tensor cores do not see yet.
            fence_async_shared()
        w = weights.index(stage)
        issued = _multiply(_rows(head, tail, stage, 0, MAIN), w, acc, k > 0, SWAP_MAIN)
        # This step stays in flight; once the one before it has ended, that one's stage is free.
        if EXTRA:
            also = _multiply(_rows(head, tail, stage, MAIN, UNIT), w, extra, k > 0, True)
            acc, extra = warpgroup_mma_wait(2, deps=[issued, also])
        else:
            acc = warpgroup_mma_wait(1, deps=[issued])
        _release(empty, stage, k > 0)
        stage, phase = _advance(stage, phase, STAGES)
    if EXTRA:
        acc, extra = warpgroup_mma_wait(0, deps=[acc, extra])
    else:
        acc = warpgroup_mma_wait(0, deps=[acc])
    _release(empty, stage, True)
    if EXTRA:
        _store(extra, c, start + MAIN, end, tile_n, N, ACTIVATION, GATED, True)
    _store(acc, c, start, end, tile_n, N, ACTIVATION, GATED, SWAP_MAIN)
    return stage, phase


@gluon.jit
def _consume(
    c, ring, notes,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, SWAP: gl.constexpr, BLOCK_M: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 0
    start, end, tile_n = _receive(notes, ring[3], stage, phase)
    while start < end:
        # Only the three largest sizes get code of their own: each costs compile time.
        units = gl.maximum(gl.cdiv(end - start, UNIT), BLOCK_M // UNIT - 2)
        for size in gl.static_range(max(BLOCK_M // UNIT - 2, 1), BLOCK_M // UNIT + 1):
            if units == size:
                stage, phase = _consume_tile(
                    c, start, end, tile_n, ring, stage, phase, size * UNIT,
                    N, K, TOP_K, ACTIVATION, GATED, SWAP,
                )  # fmt: skip
        start, end, tile_n = _receive(notes, ring[3], stage, phase)


@gluon.jit
def specialized_gemm(
    a, b, c, tiles, order, stride_a, expert_rows,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
    SWAP: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As `grouped_gemm`. b describes all experts' rows, `expert_rows` apart."""
    WIDTH: gl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    TILES_N: gl.constexpr = (N + WIDTH - 1) // WIDTH
    HEAD: gl.constexpr = BLOCK_M - UNIT if BLOCK_M & (BLOCK_M - 1) else BLOCK_M
    weights = gl.allocate_shared_memory(b.dtype, [STAGES, BLOCK_N, BLOCK_K], b.layout)
    head = gl.allocate_shared_memory(b.dtype, [STAGES, HEAD, BLOCK_K], b.layout)
    if BLOCK_M > HEAD:
        tail = gl.allocate_shared_memory(b.dtype, [STAGES, UNIT, BLOCK_K], b.layout)
    else:
        tail = head
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    notes = gl.allocate_shared_memory(
        gl.int32, [3 * STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    for stage in gl.static_range(STAGES):
        # One arrival for the tensor copies, and one for each gathering thread.
        mbarrier.init(full.index(stage), count=1 + (32 * GATHER_WARPS if TOP_K > 0 else 0))
        mbarrier.init(empty.index(stage), count=1)
    fence_async_shared()
    await_inputs(PDL)
    tiles_m = gl.load(tiles)
    if gl.program_id(0) < tiles_m * TILES_N:
        ring = (head, tail, weights, full, empty)
        gl.warp_specialize(
            [
                (_consume, (c, ring, notes, N, K, TOP_K, ACTIVATION, GATED, SWAP, BLOCK_M)),
                (_produce, (a, stride_a, order, b, expert_rows, tiles, tiles_m, ring, notes,
                            N, K, TOP_K, GATED, BLOCK_M, TILES_N)),
            ],
            [GATHER_WARPS if TOP_K > 0 else 1],
            [64 if TOP_K > 0 else 40],
        )  # fmt: skip
