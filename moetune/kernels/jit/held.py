"""The overlapped epilogue: a tile's result waits in registers, and leaves during the next tile.

Stored at once, every program's result would queue for memory while the tensor cores stood idle. A
piece is 8 of each warp's 16 rows, one cache line wide: larger ones stall the next step.
"""

from moetune.kernels.jit.epilogue import halves
from moetune.kernels.triton_api import gl, gluon

HELD_ROWS = gl.constexpr(128)
_COLUMNS = gl.constexpr(64)


@gluon.jit
def _pack(values, DTYPE: gl.constexpr):
    """Two values to a register."""
    even, odd = values.reshape(HELD_ROWS // 2, _COLUMNS // 2, 2).split()
    KIND: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    code: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def hold(acc, DTYPE: gl.constexpr):
    """The result as a tuple of pieces, from left to right."""
    if acc.shape[1] > _COLUMNS:
        low, high = halves(acc)
        return hold(low, DTYPE) + hold(high, DTYPE)
    else:
        upper, lower = acc.reshape(HELD_ROWS // 16, 2, 8, _COLUMNS).permute(0, 2, 3, 1).split()
        return _pack(upper, DTYPE), _pack(lower, DTYPE)


@gluon.jit
def store_piece(packed, c, tile, INDEX: gl.constexpr, BLOCK_N: gl.constexpr, OUTPUT: gl.constexpr):
    N: gl.constexpr = OUTPUT[0]
    start, end, tile_n = tile
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [packed], (gl.int16, gl.int16), False, 1
    )
    values = gl.join(even, odd).reshape(HELD_ROWS // 2, _COLUMNS)
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [4, 0]],  # registers
        [[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]],  # lanes
        [[8, 0], [16, 0], [32, 0]],  # warps
        [], [HELD_ROWS // 2, _COLUMNS],
    )  # fmt: skip
    values = gl.convert_layout(values.to(c.dtype.element_ty, bitcast=True), layout)
    row = gl.arange(0, HELD_ROWS // 2, gl.SliceLayout(1, layout))[:, None]
    row += (row // 8 + INDEX % 2) * 8
    n = gl.arange(0, _COLUMNS, gl.SliceLayout(0, layout))[None, :] + INDEX // 2 * _COLUMNS
    live = row < end - start
    if N % BLOCK_N != 0:
        live = live & (tile_n * BLOCK_N + n < N)
    pointers = c + (start.to(gl.int64) * N + tile_n * BLOCK_N) + (row * N + n)
    gl.store(pointers, values, mask=live, eviction_policy=OUTPUT[3])
