"""The Hopper grouped GEMM for 4-bit weights.

The weights are the left operand, which alone may be in registers, so a tile is computed transposed.
All warps load, widen and multiply. Widening leaves the tensor cores idle at times, so several
programs share a multiprocessor and fill each other's gaps.

A program takes a run of column tiles, and counts its steps on from one tile to the next. SIZES is
K, the length of a step, the tiles of a run, and the weights' rows for each expert.

These designs were measured on an H100, and did not pay:

- Tiles of 256 weight rows, with eight warps.
- Copying the weights without a tensor descriptor.
- Prefetching weights or scales into the L2 cache.
- Reordering the tokens' columns, so that a thread widens whole words. That gained 0 to 6% before
  the cost of reordering.
"""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.epilogue import rows_to_store, store_halves
from moetune.kernels.jit.fragments import (
    BLOCK,
    SECTION,
    WORDS,
    as_pairs,
    load_groups,
    shortfall,
    widen,
)
from moetune.kernels.jit.multiply import accumulator
from moetune.kernels.jit.producer import row_pointers
from moetune.kernels.jit.ring import UNIT, advance, rows_of
from moetune.kernels.jit.row_terms import with_row_terms
from moetune.kernels.jit.tiles import locate
from moetune.kernels.triton_api import (
    arrive_after_loads,
    async_load,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    sync_warps,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)


@gluon.jit
def _first_row(tile_n, half, OUTPUT: gl.constexpr):
    """Of one half of a tile, in its expert's matrix."""
    HALF: gl.constexpr = 16 * gl.num_warps()
    return tile_n * HALF + half * OUTPUT[0] if OUTPUT[2] else (2 * tile_n + half) * HALF


@gluon.jit
def _place(first_n, number, SIZES: gl.constexpr):
    """A step's column tile, and its first k."""
    STEPS: gl.constexpr = (SIZES[0] - 1) // SIZES[1] + 1
    if SIZES[2] == 1:
        return first_n, number * SIZES[1]
    else:
        return first_n + number // STEPS, number % STEPS * SIZES[1]


@gluon.jit
def _load_weights(ring, stage, matrix, first_n, number, SIZES: gl.constexpr, OUTPUT: gl.constexpr):
    _, _, weights, full = ring
    b, expert_row = matrix
    tile_n, first_k = _place(first_n, number, SIZES)
    ready = full.index(stage)
    mbarrier.expect(ready, 2 * b.block_type.nbytes)
    for half in gl.static_range(2):
        corner = [expert_row + _first_row(tile_n, half, OUTPUT), first_k // 8]
        tma_load(b, corner, ready, weights.index(2 * stage + half))


@gluon.jit
def _load_rows(ring, stage, pointers, number, SIZES: gl.constexpr):
    head, tail, _, full = ring
    BLOCKS: gl.constexpr = SIZES[1] // BLOCK
    _, first_k = _place(0, number, SIZES)
    for block in gl.static_range(BLOCKS):
        k = first_k + block * BLOCK
        for part in gl.static_range(len(pointers)):
            rows, live = pointers[part]
            if SIZES[0] % BLOCK != 0:
                within = gl.arange(0, BLOCK, gl.SliceLayout(0, rows.type.layout))[None, :]
                live = live & (k + within < SIZES[0])
            elif SIZES[0] % SIZES[1] != 0:
                live = live & (k < SIZES[0])
            async_load((head, tail)[part].index(BLOCKS * stage + block), rows + k, live)
    arrive_after_loads(full.index(stage), increment_count=False)


@gluon.jit
def _step_groups(
    scaling, first_n, number, GROUP: gl.constexpr, SIZES: gl.constexpr, OUTPUT: gl.constexpr
):
    """A step's scales and zero points, for each half of each section."""
    RAGGED_N: gl.constexpr = OUTPUT[0] % ((16 if OUTPUT[2] else 32) * gl.num_warps()) != 0
    tile_n, first_k = _place(first_n, number, SIZES)
    groups = ()
    for section in gl.static_range(SIZES[1] // SECTION):
        for half in gl.static_range(2):
            own = load_groups(
                scaling, _first_row(tile_n, half, OUTPUT), first_k + section * SECTION,
                SIZES[3], SIZES[0], GROUP, RAGGED_N, SIZES[0] % SIZES[1] != 0,
            )  # fmt: skip
            groups = groups + (own,)  # noqa: RUF005 (Triton has no starred expressions)
    return groups


@gluon.jit
def _wait(sums, IN_FLIGHT: gl.constexpr):
    if len(sums) > 1:
        return warpgroup_mma_wait(IN_FLIGHT, deps=sums)
    else:
        return (warpgroup_mma_wait(IN_FLIGHT, deps=sums),)


@gluon.jit
def _multiply(w, ring, block, sums, started):
    """Add a fragment's products to a half's sums, and wait for those of the fragment before."""
    MAIN: gl.constexpr = sums[0].shape[1]
    issued = ()
    for part in gl.static_range(len(sums)):
        x = rows_of(ring[0], ring[1], block, part * MAIN, sums[part].shape[1]).permute((1, 0))
        left = gl.convert_layout(w, gl.DotOperandLayout(0, sums[part].type.layout, 2), True)
        product = warpgroup_mma(left, x, sums[part], use_acc=started, is_async=True)
        issued = issued + (product,)  # noqa: RUF005
    return _wait(issued, len(issued))


@gluon.jit
def _finish(sums, terms, expert, first_row, SIZES: gl.constexpr, DTYPE: gl.constexpr):
    """One half's sums, as [rows, columns] of the product."""
    sums *= shortfall(DTYPE)
    row = first_row + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))[:, None]
    sums = with_row_terms(sums, terms[0], terms[1], expert, row, True, SIZES[3], terms[2])
    return sums.permute(1, 0)


@gluon.jit
def _run(
    c, destinations, tile, ring, sources, scaling, terms, groups, ROWS: gl.constexpr,
    CODE: gl.constexpr, GROUP: gl.constexpr, SIZES: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Multiply and store a program's tiles, of ROWS rows: a power of two, and perhaps one unit."""
    expert, start, end, first_n, columns = tile
    head, _, weights, full = ring
    matrix, pointers = sources
    STAGES: gl.constexpr = full.shape[0]
    HALF: gl.constexpr = weights.shape[1]
    BLOCKS: gl.constexpr = SIZES[1] // BLOCK
    STEPS: gl.constexpr = (SIZES[0] - 1) // SIZES[1] + 1
    MAIN: gl.constexpr = ROWS - UNIT if ROWS & (ROWS - 1) else ROWS
    DTYPE: gl.constexpr = head.dtype
    stage = 0
    phase = 0
    for column in range(columns):
        low = (accumulator(MAIN, HALF, True, 16),)
        if ROWS > MAIN:
            low = (low[0], accumulator(UNIT, HALF, True, 16))
        high = low
        for step in range(STEPS):
            number = column * STEPS + step
            pairs = ()
            for index in gl.static_range(len(groups)):
                pairs = pairs + (as_pairs(groups[index], CODE, DTYPE),)  # noqa: RUF005
            following = gl.minimum(number + 1, columns * STEPS - 1)
            # No proxy fence follows. It would wait for the loads of the scales, and Triton's own
            # pipelines multiply copied rows without one too.
            mbarrier.wait(full.index(stage), phase)
            for block in gl.static_range(BLOCKS):
                started = step > 0 if block == 0 else True
                packed = weights.index(2 * stage).slice(block * WORDS, WORDS, dim=1)
                w = widen(packed, pairs[block // 2 * 2], block % 2, CODE, GROUP, DTYPE)
                low = _multiply(w, ring, BLOCKS * stage + block, low, started)
                # Triton 3.6 aborts on a copy in a branch that it can prove is never taken.
                if block == 0 and SIZES[2] * STEPS > 1:
                    # Done here, this work is hidden behind a product.
                    sync_warps()
                    if number + STAGES - 1 < columns * STEPS:
                        freed = gl.where(stage == 0, STAGES, stage) - 1
                        ahead = number + STAGES - 1
                        _load_weights(ring, freed, matrix, first_n, ahead, SIZES, OUTPUT)
                        _load_rows(ring, freed, pointers, ahead, SIZES)
                    groups = _step_groups(scaling, first_n, following, GROUP, SIZES, OUTPUT)
                packed = weights.index(2 * stage + 1).slice(block * WORDS, WORDS, dim=1)
                w = widen(packed, pairs[block // 2 * 2 + 1], block % 2, CODE, GROUP, DTYPE)
                high = _multiply(w, ring, BLOCKS * stage + block, high, started)
            # With products in flight from one step to the next, ptxas would serialise them all.
            low, high = _wait(low, 0), _wait(high, 0)
            stage, phase = advance(stage, phase, STAGES)
        tile_n = first_n + column
        for part in gl.static_range(len(low)):
            rows = rows_to_store(
                destinations, start + part * MAIN, end, low[part].shape[1], HALF, True
            )
            store_halves(
                _finish(low[part], terms, expert, _first_row(tile_n, 0, OUTPUT), SIZES, DTYPE),
                _finish(high[part], terms, expert, _first_row(tile_n, 1, OUTPUT), SIZES, DTYPE),
                c, None, rows, tile_n, OUTPUT, True,
            )  # fmt: skip


@gluon.jit(do_not_specialize=["span"])
def widening_gemm(
    a, b, c, b_scale, b_zero, b_factor, b_bias, destinations, span,
    tiles, order, stride_a, expert_rows,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, EVICTION: gl.constexpr,
    CODE: gl.constexpr, GROUP: gl.constexpr, FACTORS: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, RUN: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """As `specialized_gemm`, with b described as words. A program takes RUN column tiles."""
    HALF: gl.constexpr = 16 * gl.num_warps()
    BLOCKS: gl.constexpr = BLOCK_K // BLOCK
    STEPS: gl.constexpr = (K - 1) // BLOCK_K + 1
    TILES_N: gl.constexpr = (N - 1) // (HALF if GATED else 2 * HALF) + 1
    RUNS: gl.constexpr = (TILES_N - 1) // RUN + 1
    HEAD: gl.constexpr = BLOCK_M - UNIT if BLOCK_M & (BLOCK_M - 1) else BLOCK_M
    OUTPUT: gl.constexpr = (N, ACTIVATION, GATED, EVICTION)
    SIZES: gl.constexpr = (K, BLOCK_K, RUN, 2 * N if GATED else N)
    DTYPE: gl.constexpr = a.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    head = gl.allocate_shared_memory(DTYPE, [STAGES * BLOCKS, HEAD, BLOCK], layout)
    if BLOCK_M > HEAD:
        tail = gl.allocate_shared_memory(DTYPE, [STAGES * BLOCKS, UNIT, BLOCK], layout)
    else:
        tail = head
    weights = gl.allocate_shared_memory(gl.int32, [2 * STAGES, HALF, BLOCKS * WORDS], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        # One arrival for the tensor copies, and one for each thread's copies of rows.
        mbarrier.init(full.index(stage), count=1 + 32 * gl.num_warps())
    fence_async_shared()
    # A down GEMM follows a kernel that awaited the tile table, so only its rows must wait.
    await_inputs(PDL and TOP_K > 0)
    tiles_m = gl.load(tiles)
    if gl.program_id(0) < tiles_m * RUNS:
        expert, start, end, run = locate(tiles, gl.program_id(0), tiles_m, span, RUNS)
        first_n = run * RUN
        columns = gl.minimum(RUN, TILES_N - first_n) if TILES_N % RUN else RUN
        first_group = expert.to(gl.int64) * (SIZES[3] * (K // GROUP))
        scaling = (b_scale + first_group,)
        if b_zero is not None:
            scaling = (scaling[0], b_zero + first_group)
        pointers = (row_pointers(a, stride_a, order, start, end, head, TOP_K),)
        if BLOCK_M > HEAD:
            more = row_pointers(a, stride_a, order, start + HEAD, end, tail, TOP_K)
            pointers = (pointers[0], more)
        groups = _step_groups(scaling, first_n, 0, GROUP, SIZES, OUTPUT)
        ring, matrix = (head, tail, weights, full), (b, expert * expert_rows)
        first_steps = gl.minimum(STAGES - 1, columns * STEPS)
        sync_warps()
        for step in range(first_steps):
            _load_weights(ring, step, matrix, first_n, step, SIZES, OUTPUT)
        await_inputs(PDL and TOP_K == 0)
        for step in range(first_steps):
            _load_rows(ring, step, pointers, step, SIZES)
        # A tile is rounded up to one of the three largest heights: each costs compile time.
        UNITS: gl.constexpr = (BLOCK_M - 1) // UNIT + 1
        units = gl.maximum(gl.cdiv(end - start, UNIT), UNITS - 2)
        for size in gl.static_range(max(UNITS - 2, 1), UNITS + 1):
            if units == size:
                _run(
                    c, destinations, (expert, start, end, first_n, columns), ring,
                    (matrix, pointers), scaling, (b_factor, b_bias, FACTORS), groups,
                    min(size * UNIT, BLOCK_M), CODE, GROUP, SIZES, OUTPUT,
                )  # fmt: skip
    else:  # even with no tile at all, the next kernel must not overtake the one before
        await_inputs(PDL and TOP_K == 0)
