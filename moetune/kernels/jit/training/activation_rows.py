"""The activation and its gradient as kernels of their own, for where no GEMM's epilogue has them.

A row of the pre-activation `z` has F columns, or if GATED 2F: the gate's first, or INTERLEAVED.
With a tile table, only the rows that its tiles cover are read and written.
"""

import triton
import triton.language as tl

from moetune.kernels.jit.activation import activate
from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.tiles import USED
from moetune.kernels.jit.training.slopes import backpropagate

DOT_COLUMNS = tl.constexpr(128)  # a row has a part of its dot for each run of this many


@triton.jit
def _place(tiles, rows, F: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's rows, which of them exist, and its block of columns."""
    BLOCKS: tl.constexpr = (F + BLOCK - 1) // BLOCK
    if tiles is not None:
        rows = tl.load(tiles + USED)
    row = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows, tl.program_id(0) % BLOCKS


@triton.jit
def _load(rows, live, block, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, live & (column < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _store(rows, values, live, block, WIDTH: tl.constexpr):
    column = block * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows + column, values.to(rows.dtype.element_ty), live & (column < WIDTH))


@triton.jit
def _gate_and_up(
    rows, live, block, F: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
):
    if INTERLEAVED:
        return _load(rows, live, block, 2 * F, 2 * BLOCK).reshape(rows.shape[0], BLOCK, 2).split()
    else:
        return _load(rows, live, block, F, BLOCK), _load(rows + F, live, block, F, BLOCK)


@triton.jit(do_not_specialize=["rows"])
def activate_rows(
    z, out, tiles, rows,
    F: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, live, block = _place(tiles, rows, F, ROWS, BLOCK)
    if GATED:
        gate, up = _gate_and_up(z + row * (2 * F), live, block, F, BLOCK, INTERLEAVED)
    else:
        gate, up = _load(z + row * F, live, block, F, BLOCK), None
    _store(out + row * F, activate(gate, up, ACTIVATION), live, block, F)


@triton.jit(do_not_specialize=["rows"])
def activation_gradient(
    grad, z, z_grad, weighted, dots, order, weights, scale, tiles, rows,
    F: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """From `grad`, the activated rows' gradient before their routing weights. Each is optional:

    z_grad: the gradient of z.
    weighted: the activated rows times their routing weights.
    dots: fp32 [rows, blocks], each block's part of the dot product of `grad` and the activated row.
    """
    await_inputs(PDL)
    row, live, block = _place(tiles, rows, F, ROWS, BLOCK)
    first = row * (2 * F if GATED else F)
    incoming = _load(grad + row * F, live, block, F, BLOCK)
    if GATED:
        gate, up = _gate_and_up(z + first, live, block, F, BLOCK, INTERLEAVED)
    else:
        gate, up = _load(z + first, live, block, F, BLOCK), None
    weight = 1.0
    if order is not None:
        weight = tl.load(weights + tl.load(order + row, live, 0)).to(tl.float32) * scale
    activated, gate_grad, up_grad = backpropagate(incoming * weight, gate, up, ACTIVATION)
    if z_grad is not None:
        if INTERLEAVED:
            pairs = tl.join(gate_grad, up_grad).reshape(ROWS, 2 * BLOCK)
            _store(z_grad + first, pairs, live, block, 2 * F)
        else:
            _store(z_grad + first, gate_grad, live, block, F)
            if GATED:
                _store(z_grad + first + F, up_grad, live, block, F)
    if weighted is not None:
        _store(weighted + row * F, activated * weight, live, block, F)
    if dots is not None:
        dot = tl.sum(incoming * activated, 1, keep_dims=True)
        tl.store(dots + row * ((F + BLOCK - 1) // BLOCK) + block, dot, live)
