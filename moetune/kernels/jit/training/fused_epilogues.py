"""What training does with a finished tile of the Hopper GEMM. OUTPUT is as in jit/epilogue.py.

`results` are the pre-activation, the activated rows, the pre-activation's gradient and the dots.
"""

from moetune.kernels.jit.epilogue import _store_half, halves, memory_layout, store_halves
from moetune.kernels.jit.pairs import from_pairs, to_pairs
from moetune.kernels.jit.training.activation_rows import DOT_COLUMNS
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
def _piece_height(rows, warps, swapped):
    """A piece is taken through the activation at once. With larger ones, registers would spill."""
    return rows if swapped else 16 * warps


@gluon.constexpr_function
def _piece_width(columns, swapped):
    """Swapped, the warps lie along the columns, and only halves are cut within a thread."""
    return columns // 2 if swapped else 32


@gluon.jit
def row_weights(routing, tile, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWAP: gl.constexpr):
    """For each piece's height of rows, and then their scale.

    Called before a tile is multiplied, so that these loads have ended when it is stored.
    """
    order, weights, scale = routing
    HEIGHT: gl.constexpr = _piece_height(ROWS, gl.num_warps(), SWAP)
    WIDTH: gl.constexpr = _piece_width(COLUMNS, SWAP)
    layout: gl.constexpr = memory_layout(HEIGHT, WIDTH, gl.num_warps(), SWAP, WIDTH)
    found = ()
    for first in gl.static_range(0, ROWS, HEIGHT):
        row = tile[0] + first + gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))
        found = found + (gl.load(weights + gl.load(order + row, row < tile[1], 0)),)  # noqa: RUF005
    return found, scale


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
def _paired_pieces(values, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, DTYPE: gl.constexpr):
    """From left to right, and then downward."""
    if values.shape[0] > HEIGHT:
        first, second = values.reshape(2, HEIGHT, values.shape[1]).permute(1, 2, 0).split()
        upper = _paired_pieces(first, HEIGHT, WIDTH, DTYPE)
        return upper + _paired_pieces(second, HEIGHT, WIDTH, DTYPE)
    elif values.shape[1] > WIDTH:
        first, second = halves(values)
        left = _paired_pieces(first, HEIGHT, WIDTH, DTYPE)
        return left + _paired_pieces(second, HEIGHT, WIDTH, DTYPE)
    else:
        return (to_pairs(values, DTYPE),)


@gluon.jit
def _piece_place(corner, INDEX: gl.constexpr, ACROSS: gl.constexpr, F: gl.constexpr):
    """A piece's distance from the first in rows and columns, and which of its values exist."""
    row, column, height = corner
    down, right = INDEX // ACROSS * row.shape[0], INDEX % ACROSS * column.shape[1]
    inside = row < height - down
    if F % (ACROSS * column.shape[1]) != 0:
        inside = inside & (column + right < F)
    return down, right, inside


@gluon.jit
def _load_piece(pointers, place, F: gl.constexpr):
    down, right, inside = place
    pointers += down * 2 * F + right
    gate = gl.load(pointers, inside, 0.0, eviction_policy="evict_first")
    return gate, gl.load(pointers + F, inside, 0.0, eviction_policy="evict_first")


@gluon.jit
def store_gradients(acc, results, shares, tile, OUTPUT: gl.constexpr, SWAP: gl.constexpr):
    """As `activation_gradient`, a piece at a time. The next two pieces' z is loaded meanwhile."""
    z, weighted, z_grad, dots = results
    start, end, tile_n = tile
    F: gl.constexpr = OUTPUT[0]
    DTYPE: gl.constexpr = z.dtype.element_ty
    PARTS: gl.constexpr = (F + DOT_COLUMNS - 1) // DOT_COLUMNS
    values = acc.permute(1, 0) if SWAP else acc
    COLUMNS: gl.constexpr = values.shape[1]
    HEIGHT: gl.constexpr = _piece_height(values.shape[0], gl.num_warps(), SWAP)
    WIDTH: gl.constexpr = _piece_width(COLUMNS, SWAP)
    ACROSS: gl.constexpr = COLUMNS // WIDTH
    layout: gl.constexpr = memory_layout(HEIGHT, WIDTH, gl.num_warps(), SWAP, WIDTH)
    pieces = halves(values.to(DTYPE)) if SWAP else _paired_pieces(values, HEIGHT, WIDTH, DTYPE)

    row = gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))
    column = tile_n * COLUMNS + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    corner = (row[:, None], column, end - start)
    wide = start.to(gl.int64) * (2 * F) + (row[:, None] * (2 * F) + column).to(gl.int64)
    narrow = start.to(gl.int64) * F + (row[:, None] * F + column).to(gl.int64)
    dot = gl.zeros([HEIGHT], gl.float32, gl.SliceLayout(1, layout))
    coming = _load_piece(z + wide, _piece_place(corner, 0, ACROSS, F), F)
    later = _load_piece(z + wide, _piece_place(corner, 1, ACROSS, F), F)
    for piece in gl.static_range(len(pieces)):
        gate, up = coming
        coming = later
        down, right, inside = _piece_place(corner, piece, ACROSS, F)
        incoming = pieces[piece] if SWAP else from_pairs(pieces[piece], DTYPE)
        incoming = gl.convert_layout(incoming, layout).to(gl.float32)
        if piece + 2 < len(pieces):
            later = _load_piece(z + wide, _piece_place(corner, piece + 2, ACROSS, F), F)
        weight = (shares[0][piece // ACROSS].to(gl.float32) * shares[1])[:, None]
        activated, gate_grad, up_grad = backpropagate(
            incoming * weight, gate.to(gl.float32), up.to(gl.float32), OUTPUT[1], True
        )
        if z_grad is not None:
            gates = z_grad + wide + (down * 2 * F + right)
            gl.store(gates, gate_grad.to(DTYPE), inside)
            gl.store(gates + F, up_grad.to(DTYPE), inside)
        if weighted is not None:
            gl.store(weighted + narrow + (down * F + right), (activated * weight).to(DTYPE), inside)
        if dots is not None:
            dot += gl.sum(incoming * activated, 1)
            if (piece + 1) * WIDTH % DOT_COLUMNS == 0:
                part = (tile_n * COLUMNS + right) // DOT_COLUMNS
                into = dots + (start + down + row).to(gl.int64) * PARTS + part
                gl.store(into, dot, (down + row < end - start) & (part < PARTS))
                dot = gl.zeros_like(dot)
