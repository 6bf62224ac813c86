"""The overlapped epilogue: a tile's result waits in registers, and leaves during the next tile.

Stored at once, every program's result would queue for memory while the tensor cores stood idle. A
piece is 8 of each warp's 16 rows, one cache line wide: larger ones stall the next step.
"""

from moetune.kernels.jit.compact import SECTION
from moetune.kernels.jit.compact_stores import write_section
from moetune.kernels.jit.epilogue import halves
from moetune.kernels.jit.pairs import from_pairs, to_pairs
from moetune.kernels.triton_api import gl, gluon

HELD_ROWS = gl.constexpr(128)  # of each multiprocessor
_COLUMNS = gl.constexpr(64)


@gluon.jit
def _pieces(acc, DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    if acc.shape[1] > COLUMNS:
        low, high = halves(acc)
        return _pieces(low, DTYPE, COLUMNS) + _pieces(high, DTYPE, COLUMNS)
    else:
        upper, lower = acc.reshape(acc.shape[0] // 16, 2, 8, COLUMNS).permute(0, 2, 3, 1).split()
        PIECE: gl.constexpr = (acc.shape[0] // 2, COLUMNS)
        return to_pairs(upper.reshape(PIECE), DTYPE), to_pairs(lower.reshape(PIECE), DTYPE)


@gluon.jit
def hold(acc, DTYPE: gl.constexpr):
    """The result as a tuple of pieces, from left to right. A compact piece is a section wide."""
    if DTYPE.is_int():
        return _pieces(acc, gl.bfloat16, SECTION)
    else:
        return _pieces(acc, DTYPE, _COLUMNS)


@gluon.jit
def _store_lines(packed, c, tile, INDEX: gl.constexpr, BLOCK_N: gl.constexpr, OUTPUT: gl.constexpr):
    N: gl.constexpr = OUTPUT[0]
    ROWS: gl.constexpr = packed.shape[0]
    start, end, tile_n = tile
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [4, 0]],  # registers
        [[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]],  # lanes
        [[8, 0], [16, 0], [32, 0]],  # warps
        [[64, 0]] if ROWS > 64 else [],  # the two multiprocessors of a cluster
        [ROWS, _COLUMNS],
    )  # fmt: skip
    values = gl.convert_layout(from_pairs(packed, c.dtype.element_ty), layout)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    row += (row // 8 + INDEX % 2) * 8
    n = gl.arange(0, _COLUMNS, gl.SliceLayout(0, layout))[None, :] + INDEX // 2 * _COLUMNS
    live = row < end - start
    if N % BLOCK_N != 0:
        live = live & (tile_n * BLOCK_N + n < N)
    pointers = c + (start.to(gl.int64) * N + tile_n * BLOCK_N) + (row * N + n)
    gl.store(pointers, values, mask=live, eviction_policy=OUTPUT[3])


@gluon.jit
def store_piece(packed, c, tile, INDEX: gl.constexpr, BLOCK_N: gl.constexpr, OUTPUT: gl.constexpr):
    if c.dtype.element_ty.is_int():
        row = gl.arange(0, packed.shape[0], gl.SliceLayout(1, packed.type.layout))
        row += (row // 8 + INDEX % 2) * 8
        write_section(packed, c, row, tile[0], tile[1], 2 * tile[2] + INDEX // 2, OUTPUT)
    else:
        _store_lines(packed, c, tile, INDEX, BLOCK_N, OUTPUT)
