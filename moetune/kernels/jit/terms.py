"""What the Hopper GEMM applies to a tile's finished sums: scales of whole rows, and biases.

`terms` is the scale of each row of `a`, each row's route, and the factors and biases of the
weights' rows. Any may be None. They are loaded one to a thread, so that they take few registers
while the tile is multiplied.
"""

from moetune.kernels.jit.row_terms import with_row_terms
from moetune.kernels.triton_api import gl, gluon

_COLUMN_BITS = gl.constexpr(16)


@gluon.jit
def with_expert(tile_n, expert):
    """Consumers need a tile's expert only for its terms, so it shares the column tile's note."""
    return tile_n | expert << _COLUMN_BITS


@gluon.jit
def column_tile(note):
    return note & ((1 << _COLUMN_BITS) - 1)


@gluon.jit
def _lanes(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def column_terms(terms, note, BLOCK_N: gl.constexpr, FACTORS: gl.constexpr, OUTPUT: gl.constexpr):
    """The factor and the bias of each of a tile's columns."""
    N: gl.constexpr = OUTPUT[0]
    HALF: gl.constexpr = BLOCK_N // 2
    ROWS: gl.constexpr = 2 * N if OUTPUT[2] else N
    expert, tile_n, lane = note >> _COLUMN_BITS, column_tile(note), _lanes(BLOCK_N)
    row = tile_n * HALF + lane // HALF * N + lane % HALF if OUTPUT[2] else tile_n * BLOCK_N + lane
    zeros = gl.zeros_like(lane).to(gl.float32)
    factor = with_row_terms(zeros + 1, terms[2], None, expert, row, True, ROWS, FACTORS)
    return factor, with_row_terms(-zeros, None, terms[3], expert, row, True, ROWS, FACTORS)


@gluon.jit
def source_rows(terms, start, end, ROWS: gl.constexpr, TOP_K: gl.constexpr):
    """The row of `a` for each of a tile's rows. Past the tile's end, its last repeats."""
    row = gl.minimum(start + _lanes(ROWS), end - 1)
    if terms[0] is not None and TOP_K > 0:
        row = gl.load(terms[1] + row) // TOP_K
    return row


@gluon.jit
def row_scales(terms, sources):
    return sources if terms[0] is None else gl.load(terms[0] + sources)


@gluon.jit
def _spread(values, sums, AXIS: gl.constexpr):
    """`values` along this axis of `sums`."""
    values = gl.convert_layout(values, gl.SliceLayout(1 - AXIS, sums.type.layout))
    return values[:, None] if AXIS == 0 else values[None, :]


@gluon.jit
def with_terms(sums, terms, scales, columns, SWAP: gl.constexpr):
    """`scales` is from `row_scales`, and `columns` from `column_terms`."""
    ROW_AXIS: gl.constexpr = 1 if SWAP else 0
    if terms[0] is not None:
        sums *= _spread(scales, sums, ROW_AXIS)
    if terms[2] is not None:
        sums *= _spread(columns[0], sums, 1 - ROW_AXIS)
    if terms[3] is not None:
        sums += _spread(columns[1], sums, 1 - ROW_AXIS)
    return sums
