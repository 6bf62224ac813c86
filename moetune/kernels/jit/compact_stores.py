"""How the Hopper GEMMs write compact rows. compact.py has the format, and epilogue.py OUTPUT."""

from moetune.kernels.jit.compact import (
    SECTION,
    SECTION_RUNS,
    as_words,
    row_runs,
    row_words,
    tail_words,
)
from moetune.kernels.jit.compact_runs import encoding
from moetune.kernels.jit.pairs import to_pairs
from moetune.kernels.triton_api import gl, gluon


@gluon.constexpr_function
def _run_layout(rows, columns, warps):
    """Whole runs to a thread, and four rows to a warp. It takes little shared memory to reach."""
    by_row = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    last_warp = 1 + warps.bit_length()
    by_register = [[0, 1], [0, 8], [0, 16], *[[0, 64]] * (columns > 64), *by_row[last_warp:]]
    by_lane = [[0, 2], [0, 4], [0, 32], *by_row[:2]]
    by_warp = [*by_row, [0, 0]][2:last_warp]  # with 8 rows, two warps repeat the other two
    return gl.DistributedLinearLayout(by_register, by_lane, by_warp, [], [rows, columns])


@gluon.constexpr_function
def _in_store_order(layout):
    """The same layout, with neighbouring words in neighbouring registers, to be stored together."""
    by_register = sorted(layout.reg_bases)
    return gl.DistributedLinearLayout(
        by_register, layout.lane_bases, layout.warp_bases, layout.block_bases, layout.shape
    )


@gluon.jit
def _store_words(words, into, row, count, ROW_WORDS: gl.constexpr, OUTPUT: gl.constexpr):
    layout: gl.constexpr = _in_store_order(words.type.layout)
    words = gl.convert_layout(words, layout, True)
    row = gl.convert_layout(row, gl.SliceLayout(1, layout), True)[:, None]
    word = gl.arange(0, words.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = into + (row * ROW_WORDS + word)
    gl.store(pointers, words, row < count, eviction_policy=OUTPUT[3])


@gluon.jit
def write_section(pairs, c, row, start, end, section, OUTPUT: gl.constexpr):
    """Store a section's bf16 pairs, of which a thread has whole runs. `row` counts from `start`."""
    ROWS: gl.constexpr = pairs.shape[0]
    RUNS: gl.constexpr = row_runs(OUTPUT[0])
    TAIL: gl.constexpr = c.dtype.element_ty
    ROW_WORDS: gl.constexpr = row_words(RUNS, TAIL)
    # From (half, quarter, pair, thread) to (quarter, thread, half, pair).
    even, odd = pairs.reshape(ROWS, 2, 2, 2, 2, 4).permute(0, 2, 5, 1, 3, 4).split()
    even, odd = even.split(), odd.split()
    first, second, tails = gl.inline_asm_elementwise(
        encoding(TAIL), "=r,=r,=r,r,r,r,r", [even[0], odd[0], even[1], odd[1]],
        (gl.int32,) * 3, True, 1,
    )  # fmt: skip
    into, run = as_words(c) + start.to(gl.int64) * ROW_WORDS, section * SECTION_RUNS
    first_two = gl.join(first, second).reshape(ROWS, 2 * SECTION_RUNS)
    _store_words(first_two, into + 2 * run, row, end - start, ROW_WORDS, OUTPUT)
    tails = tails.permute(0, 2, 1, 3)
    if gl.int16 == TAIL:
        low, high = tails.split()
        tails, run = low & 0xFFFF | high << 16, section * (SECTION_RUNS // 2)
    tails = tails.reshape(ROWS, tail_words(SECTION_RUNS, TAIL))
    _store_words(tails, into + 2 * RUNS + run, row, end - start, ROW_WORDS, OUTPUT)


@gluon.jit
def _as_pairs(values, SWAP: gl.constexpr):
    if SWAP:
        ROWS: gl.constexpr = values.shape[0]
        layout: gl.constexpr = _run_layout(ROWS, values.shape[1], gl.num_warps())
        bits = gl.convert_layout(values.to(gl.bfloat16), layout).to(gl.uint16, bitcast=True)
        even, odd = bits.to(gl.int32).reshape(ROWS, values.shape[1] // 2, 2).split()
        return even | odd << 16
    else:
        return to_pairs(values, gl.bfloat16)


@gluon.jit
def store_compact(low, high, c, rows, tile_n, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """Store a tile's two halves of columns."""
    ROWS: gl.constexpr = low.shape[0]
    SECTIONS: gl.constexpr = 2 * low.shape[1] // SECTION
    for index in gl.static_range(SECTIONS):
        if SECTIONS == 2:
            pairs = _as_pairs((low, high)[index], SWAP)
        else:
            pairs = gl.join(_as_pairs(low, SWAP), _as_pairs(high, SWAP))
            pairs = pairs.permute(0, 2, 1).reshape(ROWS, SECTION // 2)
        row = gl.arange(0, ROWS, gl.SliceLayout(1, pairs.type.layout))
        write_section(pairs, c, row, rows[0], rows[1], SECTIONS * tile_n + index, OUTPUT)
