"""Compact rows: the down GEMM's bf16 results in 12 bits each, on their way to the combine.

A run of 8 values shares its largest exponent. Each keeps its sign, all 7 bits of its mantissa, and
3 bits of exponent. So a value within a factor of 64 of the largest is exact, and a smaller one is
off by at most 2^-14 of the largest. A run with an infinity or a NaN is not finite.

Scaled so that its largest exponent field is 7, a bf16 leaves bits 10 to 14 free. A run's first
three pairs are stored like that, as three words. Their free bits hold the fourth pair and the
exponent. A row has every run's first two words, and then every run's third.

Runs are as a matrix instruction leaves them in four threads: of 32 columns, each has four pairs
that lie 8 columns apart. Within a section of 128 columns, their order lets a thread store 16 bytes
at a time. First words go by quarter, thread and half; third words by thread, quarter and half.
"""

import triton
import triton.language as tl

from moetune.kernels.jit.cache import LINE_BYTES, discard, set_pinned
from moetune.kernels.jit.common import await_inputs

RUN = tl.constexpr(8)
SECTION = tl.constexpr(128)
SECTION_RUNS = tl.constexpr(16)
_OWN_BITS = tl.constexpr(0x83FF83FF - 2**32)
_LINE_WORDS = tl.constexpr(LINE_BYTES.value // 4)

# From four pairs to three words. The scaling takes two products, since no bf16 is small enough.
# `lop3` with 0xd8 takes the second operand's bits where the third has ones, and else the first's.
ENCODING = tl.constexpr("""{
    .reg .b32 top, factor, tiny, t, y0, y1, y2, y3;
    max.NaN.xorsign.abs.bf16x2 top, $3, $4;
    max.NaN.xorsign.abs.bf16x2 t, $5, $6;
    max.NaN.xorsign.abs.bf16x2 top, top, t;
    prmt.b32 t, top, top, 0x1032;
    max.NaN.xorsign.abs.bf16x2 top, top, t;
    mov.b32 t, 0x03800380;
    max.NaN.xorsign.abs.bf16x2 top, top, t;
    lop3.b32 factor, top, 0x7f807f80, 0, 0x0c;
    mov.b32 tiny, 0x03000300;
    mul.rn.bf16x2 y0, $3, factor; mul.rn.bf16x2 y0, y0, tiny;
    mul.rn.bf16x2 y1, $4, factor; mul.rn.bf16x2 y1, y1, tiny;
    mul.rn.bf16x2 y2, $5, factor; mul.rn.bf16x2 y2, y2, tiny;
    mul.rn.bf16x2 y3, $6, factor; mul.rn.bf16x2 y3, y3, tiny;
    shl.b32 t, y3, 10; lop3.b32 y0, y0, t, 0x7c007c00, 0xd8;
    shl.b32 t, y3, 5; lop3.b32 y1, y1, t, 0x7c007c00, 0xd8;
    shr.b32 t, y3, 5; lop3.b32 y2, y2, t, 0x04000400, 0xd8;
    shl.b32 t, top, 4; lop3.b32 t, top, t, 0x0000ffff, 0xd8;
    lop3.b32 $2, y2, t, 0x78007800, 0xd8;
    mov.b32 $0, y0; mov.b32 $1, y1;
}""")


@triton.constexpr_function
def row_runs(columns):
    """A row has room for the widest tiles, so that stores need no mask and it is whole lines."""
    return (columns + 255) // 256 * 32


@triton.jit
def _third_place(run):
    section, quarter, thread, half = run // SECTION_RUNS, run // 8 % 2, run // 2 % 4, run % 2
    return section * SECTION_RUNS + thread * 4 + quarter * 2 + half


@triton.jit
def _decode(first_two, third):
    """The values of some runs, [runs, 2, 2, 2]."""
    first, second = first_two.to(tl.int32), (first_two >> 32).to(tl.int32)
    fourth = first >> 10 & 0x001F001F | second >> 5 & 0x03E003E0 | (third & 0x04000400) << 5
    exponent = third & 0x78000000 | (third & 0x7800) << 12
    pairs = tl.join(
        tl.join(first & _OWN_BITS, third & _OWN_BITS), tl.join(second & _OWN_BITS, fourth)
    )
    tiny = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
    return tiny * 2.0**120 * exponent.to(tl.float32, bitcast=True)[:, None, None, None]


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
    THIRDS: tl.constexpr = BLOCK // _LINE_WORDS  # lines; the first two words have twice as many
    line = tl.arange(0, 4 * THIRDS)[None, :]
    early = 2 * block * BLOCK + line * _LINE_WORDS
    late = 2 * RUNS + block * BLOCK + (line - 2 * THIRDS) * _LINE_WORDS
    inside = tl.where(line < 2 * THIRDS, early < 2 * RUNS, (line < 3 * THIRDS) & (late < 3 * RUNS))
    for first in tl.static_range(0, TOP_K, 8):
        k = first + tl.arange(0, 8)[:, None]
        row = tl.load(position + k, k < TOP_K, -1).to(tl.int64)
        tl.debug_barrier()  # every thread must have read these lines first
        words = rows + row * (3 * RUNS) + tl.where(line < 2 * THIRDS, early, late)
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
        words, live = rows + row * (3 * RUNS), (run < RUNS) & (row >= 0)
        as_longs = words.to(tl.pointer_type(tl.int64))
        first_two = tl.load(as_longs + run, live, 0, eviction_policy="evict_first")
        third = tl.load(
            words + 2 * RUNS + _third_place(run), live, 0, eviction_policy="evict_first"
        )
        total += tl.where(row >= 0, weight, 0.0) * _decode(first_two, third)
    column = block * BLOCK * RUN + tl.arange(0, BLOCK * RUN)
    result = _in_column_order((total * scale).to(out.dtype.element_ty))
    tl.store(out + token * H + column, result, mask=column < H)
    if first_spent is not None:
        _discard_block(rows, position + token * TOP_K, first_spent, block, RUNS, TOP_K, BLOCK)
    if pinned is not None:
        set_pinned(pinned, pinned_lines, False)
