"""Kernels that move or map whole rows: permute, unpermute, SwiGLU and FP8 quantisation."""

import triton
import triton.language as tl

from moetune.kernels.jit.activation import activate
from moetune.kernels.jit.cache import LINE_BYTES, discard, set_pinned
from moetune.kernels.jit.common import FP8_LARGEST, await_inputs, larger, to_fp8


@triton.jit
def _row_and_columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    return row, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def scatter_rows(
    hidden, stride, position, used_rows, out,
    H: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Read each token once and write it to the row of each of its routes. Zeroes spare rows."""
    await_inputs(PDL)
    token, column = _row_and_columns(H, BLOCK)
    values = tl.load(hidden + token * stride + column, mask=column < H)
    used = tl.load(used_rows)
    for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        route = token * TOP_K + k
        row = tl.load(position + route).to(tl.int64)
        tl.store(out + row * H + column, values, mask=(column < H) & (row >= 0))
        tl.store(out + route * H + column, 0.0, mask=(column < H) & (route >= used))


@triton.jit
def _discard_rows(
    rows, stride, position, first_spent, H: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Drop the rows that this program has read from the L2 cache, which then never writes them."""
    LINE: tl.constexpr = 8 * LINE_BYTES // rows.dtype.element_ty.primitive_bitwidth
    _, line = _row_and_columns(H // LINE, BLOCK // LINE)
    for first in tl.static_range(0, TOP_K, 8):
        k = first + tl.arange(0, 8)[:, None]
        row = tl.load(position + k, k < TOP_K, -1).to(tl.int64)
        tl.debug_barrier()  # every thread must have read these lines first
        live = (row >= first_spent) & (line < H // LINE)[None, :]
        discard(rows + row * stride + line[None, :] * LINE, live)


@triton.jit(do_not_specialize=["row_count", "first_spent", "pinned_lines"])
def combine_rows(
    rows, stride, row_count, position, weights, scale, out, first_spent, pinned, pinned_lines,
    H: tl.constexpr, TOP_K: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out[t] = scale * sum over k of weights[t, k] * rows[position[t, k]], in fp32 and k order.

    A row holds SPLITS parts side by side, which are added first. Rows from `first_spent` on are
    destroyed. They must be whole cache lines, each read only once.
    """
    await_inputs(PDL)
    token, column = _row_and_columns(H, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 16)):
        row = tl.load(position + token * TOP_K + k).to(tl.int64)
        weight = tl.load(weights + token * TOP_K + k).to(tl.float32)
        live = (row >= 0) & (row < row_count)
        values = _sum_splits(rows + row * stride + column, (column < H) & live, H, SPLITS)
        total += tl.where(live, weight, 0.0) * values
    tl.store(out + token * H + column, (total * scale).to(out.dtype.element_ty), mask=column < H)
    if first_spent is not None:
        _discard_rows(rows, stride, position + token * TOP_K, first_spent, H, TOP_K, BLOCK)
    if pinned is not None:
        set_pinned(pinned, pinned_lines, False)


@triton.jit
def gate_rows(x, stride, out, F: tl.constexpr, BLOCK: tl.constexpr):
    row, column = _row_and_columns(F, BLOCK)
    gate = tl.load(x + row * stride + column, mask=column < F).to(tl.float32)
    up = tl.load(x + row * stride + F + column, mask=column < F).to(tl.float32)
    result = activate(gate, up, "silu")
    tl.store(out + row * F + column, result.to(out.dtype.element_ty), mask=column < F)


@triton.jit
def _sum_splits(pointers, live, STRIDE: tl.constexpr, SPLITS: tl.constexpr):
    total = tl.load(pointers, live, 0.0, eviction_policy="evict_first").to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * STRIDE, live, 0.0, eviction_policy="evict_first")
    return total


@triton.jit
def finish_splits(
    parts, out, N: tl.constexpr, SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Add a split GEMM's parts, [rows, SPLITS, N or 2N], in order, and apply the activation."""
    await_inputs(PDL)
    STRIDE: tl.constexpr = 2 * N if GATED else N
    row, column = _row_and_columns(N, BLOCK)
    first = parts + row * SPLITS * STRIDE + column
    gate = _sum_splits(first, column < N, STRIDE, SPLITS)
    up = _sum_splits(first + N, column < N, STRIDE, SPLITS) if GATED else None
    result = activate(gate, up, ACTIVATION)
    tl.store(out + row * N + column, result.to(out.dtype.element_ty), mask=column < N)


@triton.jit(do_not_specialize=["pinned_lines"])
def clear_rows(out, pinned, pinned_lines, H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row, column = _row_and_columns(H, BLOCK)
    tl.store(out + row * H + column, 0.0, mask=column < H)
    if pinned is not None:
        set_pinned(pinned, pinned_lines, False)


@triton.jit
def quantize_groups(
    x,
    stride,
    groups,
    out,
    scales,
    block,
    PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    SIDE: tl.constexpr,
    held=None,
):
    """FP8 values with one scale for each group of SIDE columns, for one block of groups.

    The first `held` groups stay in the L2 cache until they are let go.
    """
    group = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, SIDE)[None, :]
    live = (group < groups)[:, None]
    first = group // PER_ROW * stride + group % PER_ROW * SIDE
    values = tl.load(x + first[:, None] + column, mask=live, other=0.0).to(tl.float32)
    values, scale = to_fp8(values, out.dtype.element_ty)
    into = out + group[:, None] * SIDE + column
    if held is not None:
        stays = (group < held)[:, None]
        tl.store(into, values, mask=stays, eviction_policy="evict_last")
        live &= ~stays
    tl.store(into, values, mask=live)
    tl.store(scales + group, scale, mask=group < groups)


@triton.jit(do_not_specialize=["groups"])
def quantize_rows(
    x,
    stride,
    groups,
    out,
    scales,
    PER_ROW: tl.constexpr,
    GROUPS: tl.constexpr,
    SIDE: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    quantize_groups(x, stride, groups, out, scales, tl.program_id(0), PER_ROW, GROUPS, SIDE)


@triton.jit
def quantize_whole_rows(
    x, stride, out, scales, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """FP8 values with one scale for each row. A row is read twice, the second time from a cache."""
    await_inputs(PDL)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    largest = tl.zeros([BLOCK], tl.float32)
    for first in range(0, K, BLOCK):
        values = tl.load(x + row * stride + first + lane, first + lane < K, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.maximum(tl.reduce(largest, 0, larger), 1e-10) / FP8_LARGEST
    tl.store(scales + row, scale)
    for first in range(0, K, BLOCK):
        values = tl.load(x + row * stride + first + lane, first + lane < K, 0.0).to(tl.float32)
        values = (values * (1 / scale)).to(out.dtype.element_ty)
        tl.store(out + row * K + first + lane, values, first + lane < K)
