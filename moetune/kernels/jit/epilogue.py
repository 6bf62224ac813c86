"""How the Hopper GEMM's consumers store a tile: activation, quantisation and layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.jit.common import activate, to_fp8


@gluon.constexpr_function
def _store_layout(rows, columns, warps, swapped):
    """Eight neighbouring columns per thread, so that a store of 16-bit values moves 16 bytes."""
    if swapped:
        return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])
    # Each warp keeps its 16 rows, so the exchange needs neither shared memory nor a barrier.
    by_warp = [[16 << bit, 0] for bit in range(warps.bit_length() - 1)]
    by_register = [[0, 1], [0, 2], [0, 4], [8, 0]]
    by_register += [[0, 1 << bit] for bit in range(5, columns.bit_length() - 1)]
    by_register += [[1 << bit, 0] for bit in range(4 + len(by_warp), rows.bit_length() - 1)]
    by_lane = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(by_register, by_lane, by_warp, [], [rows, columns])


@gluon.jit
def _store_block(values, c, c_scale, start, end, block, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """Store one block of columns: as FP8 with a scale for each row, given `c_scale`."""
    N: gl.constexpr = OUTPUT[0]
    ROWS: gl.constexpr = values.shape[0]
    WIDTH: gl.constexpr = values.shape[1]
    if c_scale is not None:
        values, scale = to_fp8(values, c.dtype.element_ty)
        rows = start + gl.arange(0, ROWS, scale.type.layout)
        into = c_scale + rows.to(gl.int64) * (N // WIDTH) + block
        gl.store(into, scale, mask=(rows < end) & (block < N // WIDTH))
    layout: gl.constexpr = _store_layout(ROWS, WIDTH, gl.num_warps(), SWAP)
    values = gl.convert_layout(values.to(c.dtype.element_ty), layout)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    n = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    live = row < end - start
    if N % (2 * WIDTH) != 0:
        live = live & (block * WIDTH + n < N)
    pointers = c + (start.to(gl.int64) * N + block * WIDTH) + (row * N + n)
    gl.store(pointers, values, mask=live, eviction_policy=OUTPUT[3])


@gluon.jit
def store_halves(low, high, c, c_scale, tile, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """OUTPUT is N, the activation, whether it is gated, and the stores' eviction policy."""
    start, end, tile_n = tile
    low = activate(low, OUTPUT[1], True)
    if OUTPUT[2]:
        _store_block(low * high, c, c_scale, start, end, tile_n, OUTPUT, SWAP)
    else:
        _store_block(low, c, c_scale, start, end, 2 * tile_n, OUTPUT, SWAP)
        high = activate(high, OUTPUT[1], True)
        _store_block(high, c, c_scale, start, end, 2 * tile_n + 1, OUTPUT, SWAP)


@gluon.jit
def store_tile(acc, c, tile, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    result = acc.permute(1, 0) if SWAP else acc
    low, high = result.reshape(result.shape[0], 2, result.shape[1] // 2).permute(0, 2, 1).split()
    store_halves(low, high, c, None, tile, OUTPUT, SWAP)
