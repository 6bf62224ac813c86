"""What training does with a finished tile of the Hopper GEMM. OUTPUT is as in jit/epilogue.py.

`results` are the pre-activation, the activated rows, the pre-activation's gradient and the dots.
"""

from moetune.kernels.jit.epilogue import _store_half, halves, store_halves
from moetune.kernels.jit.pairs import from_pairs, to_pairs
from moetune.kernels.jit.training.slopes import backpropagate
from moetune.kernels.triton_api import gl, gluon

_LINE = gl.constexpr(64)  # 16-bit values


@gluon.jit
def store_with_preactivation(acc, results, tile, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """Half of the tile's width must divide F."""
    start, end, tile_n = tile
    gate, up = halves(acc.permute(1, 0) if SWAP else acc)
    WHOLE: gl.constexpr = (2 * OUTPUT[0], "none", False, "evict_first")
    _store_half(gate, results[0], None, (start, end), tile_n, WHOLE, SWAP)
    up_block = tile_n + OUTPUT[0] // up.shape[1]
    _store_half(up, results[0], None, (start, end), up_block, WHOLE, SWAP)
    store_halves(gate, up, results[1], None, (start, end), tile_n, OUTPUT, SWAP)


@gluon.constexpr_function
def _piece_layout(swapped):
    """Eight neighbouring columns to a thread, and whole cache lines to a warp."""
    if swapped:
        return gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])
    # Each warp keeps the 16 rows that it has accumulated, and so waits for no other.
    by_register = [[0, 1], [0, 2], [0, 4], [4, 0], [8, 0]]
    by_lane = [[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]]
    return gl.DistributedLinearLayout(
        by_register, by_lane, [[16, 0], [32, 0], [64, 0]], [], [128, _LINE.value]
    )


@gluon.jit
def row_weights(routing, tile, ROWS: gl.constexpr, SWAP: gl.constexpr):
    """Called before a tile is multiplied, so that these loads have ended when it is stored."""
    order, weights, scale = routing
    row = tile[0] + gl.arange(0, ROWS, gl.SliceLayout(1, _piece_layout(SWAP)))
    return gl.load(weights + gl.load(order + row, row < tile[1], 0)), scale


@gluon.jit
def prefetch_preactivation(
    z, tile, ROWS: gl.constexpr, COLUMNS: gl.constexpr, OUTPUT: gl.constexpr
):
    """Bring a tile's gate and up values into the L2 cache. Lines past its edges repeat others."""
    F: gl.constexpr = OUTPUT[0]
    LINES: gl.constexpr = COLUMNS // _LINE
    start, end, tile_n = tile
    lane = gl.arange(0, 32 * 2 * LINES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    column = gl.minimum(tile_n * COLUMNS + lane % LINES * _LINE, F - 1) + lane // LINES % 2 * F
    for first in gl.static_range(0, ROWS, 32):
        row = gl.minimum(start + first + lane // (2 * LINES), end - 1).to(gl.int64)
        line = (z + row * (2 * F) + column).to(gl.int64)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [line], gl.int32, False, 1)


@gluon.jit
def _paired_pieces(values, DTYPE: gl.constexpr):
    """Pieces one cache line wide, from left to right."""
    if values.shape[1] > _LINE:
        low, high = halves(values)
        return _paired_pieces(low, DTYPE) + _paired_pieces(high, DTYPE)
    else:
        return (to_pairs(values, DTYPE),)


@gluon.jit
def _inside(live, column, F: gl.constexpr):
    return live if F % 256 == 0 else live & (column < F)


@gluon.jit
def _load_piece(pointers, inside, F: gl.constexpr):
    gate = gl.load(pointers, inside, 0.0, eviction_policy="evict_first")
    return gate, gl.load(pointers + F, inside, 0.0, eviction_policy="evict_first")


@gluon.jit
def store_gradients(acc, results, shares, tile, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """As `activation_gradient`, a piece at a time. The next piece's z is loaded meanwhile."""
    z, weighted, z_grad, dots = results
    start, end, tile_n = tile
    F: gl.constexpr = OUTPUT[0]
    DTYPE: gl.constexpr = z.dtype.element_ty
    layout: gl.constexpr = _piece_layout(SWAP)
    values = acc.permute(1, 0) if SWAP else acc
    ROWS: gl.constexpr = values.shape[0]
    COLUMNS: gl.constexpr = values.shape[1]
    # Swapped, the warps lie along the columns, and only halves are cut within a thread.
    WIDTH: gl.constexpr = COLUMNS // 2 if SWAP else _LINE
    pieces = halves(values.to(DTYPE)) if SWAP else _paired_pieces(values, DTYPE)

    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    n = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    live, first_n = (row < end - start)[:, None], tile_n * COLUMNS
    weight = (shares[0].to(gl.float32) * shares[1])[:, None]
    wide = start.to(gl.int64) * (2 * F) + first_n + (row[:, None] * (2 * F) + n).to(gl.int64)
    narrow = start.to(gl.int64) * F + first_n + (row[:, None] * F + n).to(gl.int64)
    dot = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
    ahead = _load_piece(z + wide, _inside(live, first_n + n, F), F)
    for piece in gl.static_range(len(pieces)):
        gate, up = ahead
        inside = _inside(live, first_n + piece * WIDTH + n, F)
        incoming = pieces[piece] if SWAP else from_pairs(pieces[piece], DTYPE)
        incoming = gl.convert_layout(incoming, layout).to(gl.float32)
        if piece + 1 < len(pieces):
            following = _inside(live, first_n + (piece + 1) * WIDTH + n, F)
            ahead = _load_piece(z + wide + (piece + 1) * WIDTH, following, F)
        activated, gate_grad, up_grad = backpropagate(
            incoming * weight, gate.to(gl.float32), up.to(gl.float32), OUTPUT[1], True
        )
        if z_grad is not None:
            gl.store(z_grad + wide + piece * WIDTH, gate_grad.to(DTYPE), inside)
            gl.store(z_grad + wide + (F + piece * WIDTH), up_grad.to(DTYPE), inside)
        if weighted is not None:
            gl.store(weighted + narrow + piece * WIDTH, (activated * weight).to(DTYPE), inside)
        if dots is not None:
            dot += gl.sum(incoming * activated, 1)
    if dots is not None:
        into = dots + (start + row).to(gl.int64) * ((F + COLUMNS - 1) // COLUMNS) + tile_n
        gl.store(into, dot, row < end - start)
