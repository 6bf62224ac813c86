"""How the Hopper GEMM's consumers store a tile: activation, quantisation and layout.

OUTPUT is N, the activation, whether it is gated, and the stores' eviction policy.
"""

from moetune.kernels.jit.activation import ROUGH, activate
from moetune.kernels.jit.common import to_fp8
from moetune.kernels.jit.compact_stores import store_compact, write_section
from moetune.kernels.jit.pairs import to_pairs
from moetune.kernels.jit.tiles import load_destinations
from moetune.kernels.triton_api import gl, gluon


@gluon.constexpr_function
def _store_layout(rows, columns, warps, swapped):
    # In the widest tiles a warp stores whole cache lines, which is faster. Narrower ones lack the
    # shared memory for that exchange.
    return memory_layout(rows, columns, warps, swapped, 64 if columns == 128 else 32)


@gluon.constexpr_function
def memory_layout(rows, columns, warps, swapped, lane_columns):
    """Eight neighbouring columns per thread, so that a store of 16-bit values moves 16 bytes.

    Unless it is swapped, each warp keeps its 16 rows, and its lanes lie across `lane_columns`.
    """
    if swapped:
        return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])
    across = lane_columns.bit_length() - 1
    by_column = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    by_row = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    first_warp, last_warp = 4, 3 + warps.bit_length()
    by_lane = by_column[3:across] + by_row[: 8 - across]
    by_register = by_column[:3] + by_row[8 - across : first_warp] + by_column[across:]
    by_register += by_row[last_warp:]
    by_warp = by_row[first_warp:last_warp]
    return gl.DistributedLinearLayout(by_register, by_lane, by_warp, [], [rows, columns])


@gluon.jit
def rows_to_store(
    destinations, start, end, ROWS: gl.constexpr, WIDTH: gl.constexpr, SWAP: gl.constexpr
):
    """(start, end), followed with `destinations` by each row's token and weight.

    Called before a tile is multiplied, so that these loads have ended when it is stored.
    """
    if destinations is None:
        return start, end
    else:
        # Without SWAP, the layout for 32 columns gives a thread the rows that it accumulates.
        layout: gl.constexpr = _store_layout(ROWS, WIDTH if SWAP else 32, gl.num_warps(), SWAP)
        row = start + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        token, weight = load_destinations(destinations, row, row < end)
        return start, end, token, weight


@gluon.jit
def halves(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _weighted(values, rows):
    if len(rows) > 2:
        values *= gl.convert_layout(rows[3], gl.SliceLayout(1, values.type.layout))[:, None]
    return values


@gluon.constexpr_function
def _addition(dtype, eviction):
    """PTX that adds eight values. Its operands: 8 unused results, 8 addresses, 8 masks, 4 pairs."""
    kind = "bf16x2" if dtype.is_bf16() else "f16x2"
    return (
        "{ .reg .pred p; .reg .b64 policy; setp.ne.b32 p, $16, 0; "
        f"createpolicy.fractional.L2::{eviction or 'evict_normal'}.b64 policy, 1.0; "
        f"@p red.relaxed.gpu.global.add.noftz.L2::cache_hint.v4.{kind} "
        "[$8], {$24, $25, $26, $27}, policy; }"
    )


_ADDITION_OPERANDS = gl.constexpr(",".join(["=r"] * 8 + ["l"] * 8 + ["r"] * 12))


@gluon.jit
def _write(values, c, rows, block, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """Store one block of columns, or add it to the rows' tokens."""
    N: gl.constexpr = OUTPUT[0]
    ROWS: gl.constexpr = values.shape[0]
    WIDTH: gl.constexpr = values.shape[1]
    start, end = rows[:2]
    layout: gl.constexpr = _store_layout(ROWS, WIDTH, gl.num_warps(), SWAP)
    values = gl.convert_layout(values, layout)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    n = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    live = row < end - start
    if N % (2 * WIDTH) != 0:
        live = live & (block * WIDTH + n < N)
    if len(rows) == 2:
        pointers = c + (start.to(gl.int64) * N + block * WIDTH) + (row * N + n)
        gl.store(pointers, values, mask=live, eviction_policy=OUTPUT[3])
    else:
        # LLVM would abort the process on the instruction below with wider values.
        gl.static_assert(values.dtype.primitive_bitwidth == 16, "only 16-bit rows can be scattered")
        token = gl.convert_layout(rows[2], gl.SliceLayout(1, layout)).to(gl.int64)
        pointers = c + (token * N + block * WIDTH)[:, None] + n
        gl.inline_asm_elementwise(
            _addition(values.dtype, OUTPUT[3]), _ADDITION_OPERANDS,
            [pointers.to(gl.int64), live.to(gl.int32), values], gl.int32, False, 8,
        )  # fmt: skip


@gluon.jit
def _store_half(values, c, c_scale, rows, block, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """Given `c_scale`, as FP8 with a scale for each row."""
    DTYPE: gl.constexpr = c.dtype.element_ty
    ROWS: gl.constexpr = values.shape[0]
    WIDTH: gl.constexpr = values.shape[1]
    if c_scale is not None:
        BLOCKS: gl.constexpr = OUTPUT[0] // WIDTH
        values, scale = to_fp8(values, DTYPE)
        row = rows[0] + gl.arange(0, ROWS, scale.type.layout)
        into = c_scale + row.to(gl.int64) * BLOCKS + block
        gl.store(into, scale, mask=(row < rows[1]) & (block < BLOCKS))
    if SWAP:
        # A thread holds values of many rows here. After the exchange it needs fewer rows' weights.
        layout: gl.constexpr = _store_layout(ROWS, WIDTH, gl.num_warps(), SWAP)
        values = gl.convert_layout(values.to(DTYPE), layout)
    _write(_weighted(values, rows).to(DTYPE), c, rows, block, OUTPUT, SWAP)


@gluon.jit
def store_halves(low, high, c, c_scale, rows, tile_n, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """Store a tile's two halves of columns. In a gated GEMM they are the gate and up values."""
    ACTIVATION: gl.constexpr = OUTPUT[1]
    GATED: gl.constexpr = OUTPUT[2]
    PTX: gl.constexpr = True if c_scale is None else ROUGH
    if c.dtype.element_ty.is_int():
        store_compact(low, high, c, rows, tile_n, OUTPUT, SWAP)
    elif GATED:
        _store_half(activate(low, high, ACTIVATION, PTX), c, c_scale, rows, tile_n, OUTPUT, SWAP)
    else:
        low = activate(low, None, ACTIVATION, PTX)
        _store_half(low, c, c_scale, rows, 2 * tile_n, OUTPUT, SWAP)
        high = activate(high, None, ACTIVATION, PTX)
        _store_half(high, c, c_scale, rows, 2 * tile_n + 1, OUTPUT, SWAP)


@gluon.jit
def store_half(values, c, rows, block, OUTPUT: gl.constexpr):
    """Store a section of a tile that is not swapped, and has no activation."""
    if c.dtype.element_ty.is_int():
        pairs = to_pairs(values, gl.bfloat16)
        row = gl.arange(0, values.shape[0], gl.SliceLayout(1, pairs.type.layout))
        write_section(pairs, c, row, rows[0], rows[1], block, OUTPUT)
    else:
        _store_half(values, c, None, rows, block, OUTPUT, False)


@gluon.jit
def store_tile(acc, c, rows, tile_n, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    low, high = halves(acc.permute(1, 0) if SWAP else acc)
    store_halves(low, high, c, None, rows, tile_n, OUTPUT, SWAP)
