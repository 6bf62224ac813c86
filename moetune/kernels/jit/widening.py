"""The Hopper grouped GEMM for 4-bit weights. widening_loads.py explains the ring and SIZES.

The weights are the left operand, which alone may be in registers, so a tile is computed transposed.
All four warps load, widen and multiply. Widening leaves the tensor cores idle at times, so several
programs share a multiprocessor and fill each other's gaps.

These designs were measured on an H100, and did not pay:

- Tiles of 256 weight rows, with eight warps.
- Copying the weights without a tensor descriptor.
- Prefetching weights or scales into the L2 cache.
- Reordering the tokens' columns, so that a thread widens whole words. That gained 0 to 6% before
  the cost of reordering.
- Fewer registers, for five or six programs to a multiprocessor.
- Fetching 64 or 256 bytes of a row at a time, in place of 128.
- For 8 rows, a kernel with no ring, whose warps split K and load straight into registers. It was 3
  to 6% faster on gpt-oss's layer, and 6 to 14% slower on others.
"""

from moetune.kernels.jit.cache import prefetch
from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.epilogue import rows_to_store, store_halves
from moetune.kernels.jit.fragments import BLOCK, SECTION, WORDS, as_pairs, shortfall, widen
from moetune.kernels.jit.multiply import await_sums, new_sums
from moetune.kernels.jit.progress import await_rows, end_last, report_rows, start_early
from moetune.kernels.jit.ring import ROW_BYTES, UNIT, advance, main_rows, rows_of
from moetune.kernels.jit.row_terms import with_row_terms
from moetune.kernels.jit.tile_loads import row_pointers
from moetune.kernels.jit.tiles import locate
from moetune.kernels.jit.widening_loads import HALF, first_row, load_rows, load_weights, step_groups
from moetune.kernels.triton_api import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    sync_warps,
    warpgroup_mma,
)


@gluon.jit
def _multiply(w, ring, block, sums, started):
    """Add a fragment's products to a half's sums, and wait for those of the fragment before."""
    MAIN: gl.constexpr = sums[0].shape[1]
    issued = ()
    for part in gl.static_range(len(sums)):
        x = rows_of(ring[0], ring[1], block, part * MAIN, sums[part].shape[1]).permute((1, 0))
        left = gl.convert_layout(w, gl.DotOperandLayout(0, sums[part].type.layout, 2), True)
        product = warpgroup_mma(left, x, sums[part], use_acc=started, is_async=True)
        issued = issued + (product,)  # noqa: RUF005 (Triton has no starred expressions)
    return await_sums(issued, len(issued))


@gluon.jit
def _load_ahead(
    program, groups, stage, number, MOST_LEFT: gl.constexpr,
    GROUP: gl.constexpr, SIZES: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Refill the stage before this one, and give the next step's scales."""
    ring, matrix, pointers, scaling, first_n, columns = program
    STAGES: gl.constexpr = ring[3].shape[0]
    steps = columns * ((SIZES[0] - 1) // SIZES[1] + 1)
    # Triton 3.6 aborts on a copy in a branch that it can prove is never taken.
    if MOST_LEFT >= STAGES - 1:
        sync_warps()
        ahead = number + STAGES - 1
        if ahead < steps:
            freed = gl.where(stage == 0, STAGES, stage) - 1
            load_weights(ring, freed, matrix, first_n, ahead, SIZES, OUTPUT)
            load_rows(ring, freed, pointers, ahead, SIZES)
    if MOST_LEFT > 0:
        following = gl.minimum(number + 1, steps - 1)
        groups = step_groups(scaling, first_n, following, GROUP, SIZES, OUTPUT)
    return groups


@gluon.jit
def _step(
    state, program, column, step, BLOCKS: gl.constexpr,
    CODE: gl.constexpr, GROUP: gl.constexpr, SIZES: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Multiply the first BLOCKS blocks of a stage, and start the loads of later steps."""
    low, high, groups, stage, phase = state
    ring = program[0]
    head, _, weights, full = ring
    STEPS: gl.constexpr = (SIZES[0] - 1) // SIZES[1] + 1
    # The most steps that can follow this one. Only the last of a tile is short.
    MOST_LEFT: gl.constexpr = SIZES[2] * STEPS - (STEPS if SIZES[1] > BLOCKS * BLOCK else 1)
    pairs = ()
    for index in gl.static_range(len(groups)):
        pairs = pairs + (as_pairs(groups[index], CODE, head.dtype),)  # noqa: RUF005
    # No proxy fence follows. It would wait for the loads of the scales, and Triton's own pipelines
    # multiply copied rows without one too.
    mbarrier.wait(full.index(stage), phase)
    for block in gl.static_range(BLOCKS):
        started = step > 0 if block == 0 else True
        rows = SIZES[1] // BLOCK * stage + block
        scales = pairs[block * BLOCK // SECTION * 2], pairs[block * BLOCK // SECTION * 2 + 1]
        w = widen(weights.index(2 * stage), scales[0], block, CODE, GROUP, head.dtype)
        low = _multiply(w, ring, rows, low, started)
        if block == 0:  # done here, this work is hidden behind a product
            number = column * STEPS + step
            groups = _load_ahead(program, groups, stage, number, MOST_LEFT, GROUP, SIZES, OUTPUT)
        w = widen(weights.index(2 * stage + 1), scales[1], block, CODE, GROUP, head.dtype)
        high = _multiply(w, ring, rows, high, started)
    # With products in flight from one step to the next, ptxas would serialise them all.
    low, high = await_sums(low, 0), await_sums(high, 0)
    stage, phase = advance(stage, phase, full.shape[0])
    return low, high, groups, stage, phase


@gluon.jit
def _prefetch_biases(biases, tile_n, SIZES: gl.constexpr, OUTPUT: gl.constexpr):
    """Or `_finish` would wait for memory."""
    lane = gl.arange(0, 2 * HALF, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    row = first_row(tile_n, lane // HALF, OUTPUT) + lane % HALF
    prefetch(biases + row, row < SIZES[3])


@gluon.jit
def _finish(sums, terms, expert, row, SIZES: gl.constexpr, DTYPE: gl.constexpr):
    """The sums of the half that begins at this weight row, as [rows, columns] of the product."""
    sums *= shortfall(DTYPE)
    row += gl.arange(0, HALF, gl.SliceLayout(1, sums.type.layout))[:, None]
    sums = with_row_terms(sums, terms[0], terms[1], expert, row, True, SIZES[3], terms[2])
    return sums.permute(1, 0)


@gluon.jit
def _run(
    c, destinations, tile, program, terms, groups, ROWS: gl.constexpr,
    CODE: gl.constexpr, GROUP: gl.constexpr, SIZES: gl.constexpr, OUTPUT: gl.constexpr,
):  # fmt: skip
    """Multiply and store a program's tiles, of ROWS rows: a power of two, and perhaps one unit."""
    expert, start, end = tile
    ring, _, _, _, first_n, columns = program
    MAIN: gl.constexpr = main_rows(ROWS)
    DTYPE: gl.constexpr = ring[0].dtype
    BLOCKS: gl.constexpr = SIZES[1] // BLOCK
    ALL_BLOCKS: gl.constexpr = (SIZES[0] - 1) // BLOCK + 1
    stage = 0
    phase = 0
    for column in range(columns):
        sums = new_sums(ROWS, HALF, True, 16)
        state = (sums, sums, groups, stage, phase)
        if ALL_BLOCKS >= BLOCKS:
            for step in range(ALL_BLOCKS // BLOCKS):
                state = _step(state, program, column, step, BLOCKS, CODE, GROUP, SIZES, OUTPUT)
        if ALL_BLOCKS % BLOCKS != 0:
            state = _step(
                state, program, column, ALL_BLOCKS // BLOCKS, ALL_BLOCKS % BLOCKS,
                CODE, GROUP, SIZES, OUTPUT,
            )  # fmt: skip
        low, high, groups, stage, phase = state
        tile_n = first_n + column
        for part in gl.static_range(len(low)):
            first = start + part * MAIN
            rows = rows_to_store(destinations, first, end, low[part].shape[1], HALF, True)
            store_halves(
                _finish(low[part], terms, expert, first_row(tile_n, 0, OUTPUT), SIZES, DTYPE),
                _finish(high[part], terms, expert, first_row(tile_n, 1, OUTPUT), SIZES, DTYPE),
                c, None, rows, tile_n, OUTPUT, True,
            )  # fmt: skip


@gluon.jit(do_not_specialize=["span"])
def widening_gemm(
    a, b, c, b_scale, b_zero, b_factor, b_bias, destinations, span,
    tiles, order, stride_a, expert_rows, pending,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, EVICTION: gl.constexpr,
    CODE: gl.constexpr, GROUP: gl.constexpr, FACTORS: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, RUN: gl.constexpr,
    OUTWARD: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As `specialized_gemm`, with b described as words. A program takes RUN column tiles."""
    BLOCKS: gl.constexpr = BLOCK_K // BLOCK
    STEPS: gl.constexpr = (K - 1) // BLOCK_K + 1
    TILES_N: gl.constexpr = (N - 1) // (HALF if GATED else 2 * HALF) + 1
    RUNS: gl.constexpr = (TILES_N - 1) // RUN + 1
    HEAD: gl.constexpr = main_rows(BLOCK_M)
    OUTPUT: gl.constexpr = (N, ACTIVATION, GATED, EVICTION)
    SIZES: gl.constexpr = (K, BLOCK_K, RUN, 2 * N if GATED else N, OUTWARD)
    DTYPE: gl.constexpr = a.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(ROW_BYTES, 16, rank=2)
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
    FOLLOWS: gl.constexpr = pending is not None and TOP_K == 0
    if FOLLOWS:
        start_early()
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
        groups = step_groups(scaling, first_n, 0, GROUP, SIZES, OUTPUT)
        ring, matrix = (head, tail, weights, full), (b, expert * expert_rows)
        first_steps = gl.minimum(STAGES - 1, columns * STEPS)
        sync_warps()
        for step in range(first_steps):
            load_weights(ring, step, matrix, first_n, step, SIZES, OUTPUT)
        if FOLLOWS:
            await_rows(pending, start, end)
            sync_warps()
        else:
            await_inputs(PDL and TOP_K == 0)
        for step in range(first_steps):
            load_rows(ring, step, pointers, step, SIZES)
        if b_bias is not None:
            _prefetch_biases(b_bias + expert.to(gl.int64) * SIZES[3], first_n, SIZES, OUTPUT)
        program = (ring, matrix, pointers, scaling, first_n, columns)
        # A tile is rounded up to one of the three largest heights: each costs compile time.
        UNITS: gl.constexpr = (BLOCK_M - 1) // UNIT + 1
        units = gl.maximum(gl.cdiv(end - start, UNIT), UNITS - 2)
        for size in gl.static_range(max(UNITS - 2, 1), UNITS + 1):
            if units == size:
                _run(
                    c, destinations, (expert, start, end), program, (b_factor, b_bias, FACTORS),
                    groups, min(size * UNIT, BLOCK_M), CODE, GROUP, SIZES, OUTPUT,
                )  # fmt: skip
        if pending is not None and TOP_K > 0:
            sync_warps()
            report_rows(pending, start, end)
    elif not FOLLOWS:  # even with no tile at all, the next kernel must not overtake the one before
        await_inputs(PDL and TOP_K == 0)
    if FOLLOWS:
        end_last()
