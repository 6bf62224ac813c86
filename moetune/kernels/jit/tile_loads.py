"""How a producer of the Hopper GEMM fills the ring with one tile's steps.

`operands` is the rows, their stride, the weights' descriptor and the rows of an expert in it. To
prefetch, the tensor that it describes and its stride follow.
"""

from moetune.kernels.jit.cache import prefetch
from moetune.kernels.jit.common import FP8_BLOCK
from moetune.kernels.jit.pace import MARK_STEPS, keep_pace
from moetune.kernels.jit.progress import await_early_rows, await_rows, show_to_copy_engine
from moetune.kernels.jit.ring import ROW_BYTES, SHARE, UNIT, advance, post, regroup, rows_of
from moetune.kernels.jit.terms import with_expert
from moetune.kernels.triton_api import arrive_after_loads, async_load, gl, gluon, mbarrier, tma_load

_DEEP = gl.constexpr(7)  # from this many stages on, a ring is filled two stages at a time


@gluon.jit
def _sources(order, start, end, ROWS: gl.constexpr, TOP_K: gl.constexpr, layout: gl.constexpr):
    """Where the rows from `start` on come from, and which of them the tile has."""
    row = start + gl.arange(0, ROWS, layout)
    source = gl.load(order + row, mask=row < end, other=0) // TOP_K if TOP_K > 0 else row
    return source.to(gl.int64), row < end


@gluon.jit
def row_pointers(a, stride_a, order, start, end, blocks, TOP_K: gl.constexpr):
    BLOCK_K: gl.constexpr = blocks.shape[2]
    layout: gl.constexpr = gl.BlockedLayout([1, BLOCK_K // 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    token, live = _sources(order, start, end, blocks.shape[1], TOP_K, gl.SliceLayout(1, layout))
    k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, layout))[None, :]
    return a + token[:, None] * stride_a + k, live[:, None]


@gluon.jit
def _scale_pointers(
    scaling, order, tile,
    N: gl.constexpr, STEPS: gl.constexpr, TOP_K: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    """Pointers to the first step's scales: each row's, its mask, and those of the weights.

    Every thread copies one of the weights' scales: the first half of them that of the first half.
    """
    expert, start, end, tile_n = tile
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    source, live = _sources(order, start, end, scaling[2].shape[1], TOP_K, layout)
    THREADS: gl.constexpr = scaling[3].shape[1]
    half = gl.arange(0, THREADS, layout) // (THREADS // 2)
    BLOCKS: gl.constexpr = (2 * N if GATED else N) // FP8_BLOCK
    block = tile_n + half * (BLOCKS // 2) if GATED else gl.minimum(2 * tile_n + half, BLOCKS - 1)
    return scaling[0] + source * STEPS, live, scaling[1] + (expert * BLOCKS + block) * STEPS


@gluon.jit
def _load_weights(
    b, first_row, tile_n, k, weights, stage, ready,
    N: gl.constexpr, GATED: gl.constexpr, K_MAJOR: gl.constexpr,
):  # fmt: skip
    if K_MAJOR:
        HALF: gl.constexpr = weights.shape[1] // 2
        row = first_row + tile_n * (HALF if GATED else 2 * HALF)
        for half in gl.static_range(2):
            into = regroup(weights, HALF).index(2 * stage + half)
            tma_load(b, [row + half * (N if GATED else HALF), k], ready, into)
    else:
        corner = [first_row + k, tile_n * weights.shape[2]]
        tma_load(b, corner, ready, weights.index(stage))


@gluon.jit
def _row_starts(
    stored, first_row, tile_n, N: gl.constexpr, GATED: gl.constexpr, BLOCK_N: gl.constexpr
):
    """Pointers to a tile's rows of weights. Past the matrix, its last row repeats."""
    HALF: gl.constexpr = BLOCK_N // 2
    lane = gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    if GATED:
        row = gl.minimum(tile_n * HALF + lane % HALF, N - 1) + lane // HALF * N
    else:
        row = gl.minimum(tile_n * BLOCK_N + lane, N - 1)
    return stored[0] + (first_row + row).to(gl.int64) * stored[1]


@gluon.jit
def load_tile(
    operands, order, tile, note, ring, notes, scaling, pending, pace, stage, phase,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr, GATED: gl.constexpr,
    BLOCK_M: gl.constexpr, K_MAJOR: gl.constexpr, HAS_TERMS: gl.constexpr, COPIED: gl.constexpr,
):  # fmt: skip
    """Gives the next stage, its phase and the new `pace`. The consumers receive `note`.

    The threads copy the rows if COPIED, and otherwise a descriptor does. `pace` is empty, or the
    arguments of `keep_pace`. In block FP8, any `pending` is from `early_progress`.
    """
    a, stride_a, b, expert_rows = operands[:4]
    PREFETCHES: gl.constexpr = len(operands) > 4
    head, tail, weights, full, empty = ring
    HEAD: gl.constexpr = head.shape[1]
    STEPS: gl.constexpr = (K - 1) // head.shape[2] + 1
    SCALED: gl.constexpr = len(scaling) > 0
    BOX: gl.constexpr = min(SHARE, BLOCK_M) if SCALED else UNIT  # the rows of one tensor copy
    BLOCK_N: gl.constexpr = weights.shape[1 if K_MAJOR else 2]
    # The weights of two steps are neighbours in memory, and are read faster together. Only a deep
    # ring can afford to wait until two stages are free.
    PAIRED: gl.constexpr = K_MAJOR and full.shape[0] >= _DEEP
    expert, start, end, tile_n = tile
    boxes = gl.cdiv(end - start, BOX)
    if COPIED:
        head_from, head_live = row_pointers(a, stride_a, order, start, end, head, TOP_K)
        if BLOCK_M > HEAD:
            tail_from, tail_live = row_pointers(a, stride_a, order, start + HEAD, end, tail, TOP_K)
    if SCALED:
        a_scale, live, b_scale = _scale_pointers(scaling, order, tile, N, STEPS, TOP_K, GATED)
    if PREFETCHES:
        row_starts = _row_starts(operands[4:], expert * expert_rows, tile_n, N, GATED, BLOCK_N)
    if pending is not None and SCALED:
        await_early_rows(pending, start, end)
    elif pending is not None:
        await_rows(pending, start, end)
    mbarrier.wait(empty.index(stage), phase)
    post(notes, stage, start, end, with_expert(note, expert) if HAS_TERMS else note)
    if pending is not None and not SCALED:
        show_to_copy_engine()
    for step in range(STEPS):
        k = step * head.shape[2]
        if PAIRED and step % 2 == 0:
            next_stage, next_phase = advance(stage, phase, full.shape[0])
            mbarrier.wait(empty.index(next_stage), next_phase)
        mbarrier.wait(empty.index(stage), phase)
        ready = full.index(stage)
        if PREFETCHES:  # noqa: SIM102 (the outer test is made at compile time)
            # Memory serves two neighbouring lines faster together than apart.
            if step % 2 == 0:
                following = k + head.shape[2]
                prefetch(row_starts + following, following < K)
        if COPIED:
            mbarrier.expect(ready, BLOCK_N * ROW_BYTES)
        else:
            for count in gl.static_range(1, BLOCK_M // BOX + 1):
                mbarrier.expect(ready, (BLOCK_N + count * BOX) * ROW_BYTES, boxes == count)
        first_row = expert * expert_rows
        _load_weights(b, first_row, tile_n, k, weights, stage, ready, N, GATED, K_MAJOR)
        if COPIED:
            async_load(head.index(stage), head_from + k, head_live)
            if BLOCK_M > HEAD and end - start > HEAD:
                async_load(tail.index(stage), tail_from + k, tail_live)
        else:
            for box in gl.static_range(BLOCK_M // BOX):
                rows = rows_of(head, tail, stage, box * BOX, BOX)
                corner = [start + box * BOX, k]
                tma_load(a, corner, ready, rows, box < boxes)
        if SCALED:
            row_scales, weight_scales = scaling[2].index(stage), scaling[3].index(stage)
            async_load(row_scales, a_scale + step, live)
            async_load(weight_scales, b_scale + step)
        if COPIED or SCALED:
            arrive_after_loads(ready, increment_count=False)
        stage, phase = advance(stage, phase, full.shape[0])
        if len(pace) > 0:  # noqa: SIM102 (as above)
            if step % MARK_STEPS == 0:
                tiles, marks, programs = pace
                keep_pace(tiles, marks, programs)
                pace = (tiles, marks + 1, programs)
    return stage, phase, pace


@gluon.jit
def end_loads(ring, notes, stage, phase, THREADS_ARRIVE: gl.constexpr):
    """Tell the consumers that no tile follows."""
    full, empty = ring[3:]
    mbarrier.wait(empty.index(stage), phase)
    post(notes, stage, 0, 0, 0)
    mbarrier.arrive(full.index(stage))
    if THREADS_ARRIVE:
        arrive_after_loads(full.index(stage), increment_count=False)
