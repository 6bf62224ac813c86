"""Compact rows: the down GEMM's bf16 results in 12 or 10 bits each, on their way to the combine.

compact_runs.py packs a run of 8 values into two words and a tail. A row has every run's words, and
then every run's tail. Rows are known by their integer type, which is that of the tails.

Runs are as a matrix instruction leaves them in four threads: of 32 columns, each has four pairs
that lie 8 columns apart. Within a section of 128 columns, their order lets a thread store 16 bytes
at a time. Words go by quarter, thread and half; tails by thread, quarter and half.
"""

import triton
import triton.language as tl

from moetune.kernels.jit.cache import LINE_BYTES, discard, set_pinned
from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.compact_runs import decode

RUN = tl.constexpr(8)
SECTION = tl.constexpr(128)
SECTION_RUNS = tl.constexpr(16)
_LINE_WORDS = tl.constexpr(LINE_BYTES.value // 4)


@triton.constexpr_function
def row_runs(columns):
    """A row has room for the widest tiles, so that stores need no mask on its columns."""
    return (columns + 255) // 256 * 32


@triton.constexpr_function
def tail_words(runs, dtype):
    return runs * dtype.primitive_bitwidth // 32


@triton.constexpr_function
def row_words(runs, dtype):
    return 2 * runs + tail_words(runs, dtype)


@triton.jit
def as_words(rows):
    return rows.to(tl.pointer_type(tl.int32))


@triton.jit
def _tail_place(run):
    section, quarter, thread, half = run // SECTION_RUNS, run // 8 % 2, run // 2 % 4, run % 2
    return section * SECTION_RUNS + thread * 4 + quarter * 2 + half


@triton.jit
def _in_column_order(values):
    RUNS: tl.constexpr = values.shape[0]
    # From (section, quarter, thread, half, pair, value).
    by_section = values.reshape(RUNS // SECTION_RUNS, 2, 4, 2, 4, 2)
    return by_section.permute(0, 3, 1, 4, 2, 5).reshape(RUNS * RUN)


@triton.jit
def _discard_block(
    rows, position, first_spent, block, RUNS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Drop the lines that this program has read from the L2 cache, which then never writes them."""
    TAIL: tl.constexpr = rows.dtype.element_ty
    WORDS: tl.constexpr = row_words(RUNS, TAIL)
    EARLY: tl.constexpr = 2 * BLOCK // _LINE_WORDS  # the lines that are not tails
    LINES: tl.constexpr = row_words(BLOCK, TAIL) // _LINE_WORDS
    line = tl.arange(0, 2 * EARLY)[None, :]
    early = 2 * block * BLOCK + line * _LINE_WORDS
    late = 2 * RUNS + block * tail_words(BLOCK, TAIL) + (line - EARLY) * _LINE_WORDS
    inside = tl.where(line < EARLY, early < 2 * RUNS, (line < LINES) & (late < WORDS))
    for first in tl.static_range(0, TOP_K, 8):
        k = first + tl.arange(0, 8)[:, None]
        row = tl.load(position + k, k < TOP_K, -1).to(tl.int64)
        tl.debug_barrier()  # every thread must have read these lines first
        words = as_words(rows) + row * WORDS + tl.where(line < EARLY, early, late)
        discard(words, (row >= first_spent) & inside)


@triton.jit(do_not_specialize=["first_spent", "pinned_lines"])
def combine_compact(
    rows, position, weights, scale, out, first_spent, pinned, pinned_lines,
    H: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """As `combine_rows`, on compact rows. A program takes BLOCK runs of one token."""
    await_inputs(PDL)
    RUNS: tl.constexpr = row_runs(H)
    BLOCKS: tl.constexpr = (RUNS + BLOCK - 1) // BLOCK
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    run = block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK, 2, 2, 2], tl.float32)
    for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 16)):
        row = tl.load(position + token * TOP_K + k).to(tl.int64)
        weight = tl.load(weights + token * TOP_K + k).to(tl.float32)
        words = as_words(rows) + row * row_words(RUNS, rows.dtype.element_ty)
        live = (run < RUNS) & (row >= 0)
        as_longs = words.to(tl.pointer_type(tl.int64))
        first_two = tl.load(as_longs + run, live, 0, eviction_policy="evict_first")
        tails = (words + 2 * RUNS).to(rows.dtype)
        tail = tl.load(tails + _tail_place(run), live, 0, eviction_policy="evict_first")
        total += tl.where(row >= 0, weight, 0.0) * decode(first_two, tail)
    column = block * BLOCK * RUN + tl.arange(0, BLOCK * RUN)
    result = _in_column_order((total * scale).to(out.dtype.element_ty))
    tl.store(out + token * H + column, result, mask=column < H)
    if first_spent is not None:
        _discard_block(rows, position + token * TOP_K, first_spent, block, RUNS, TOP_K, BLOCK)
    if pinned is not None:
        set_pinned(pinned, pinned_lines, False)
