"""The backward pass's small reductions. Each has a fixed order, so its result repeats."""

import triton
import triton.language as tl

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.schedule import _load_groups


@triton.jit(do_not_specialize=["routes"])
def sum_route_parts(
    parts, position, extra, scale, out, routes,
    PARTS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out[route] = scale * (extra[route] + the sum of parts[position[route]]); 0 with no row."""
    await_inputs(PDL)
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(position + route, route < routes, -1).to(tl.int64)[:, None]
    part = tl.arange(0, LANES)[None, :]
    total = tl.sum(tl.load(parts + row * PARTS + part, (row >= 0) & (part < PARTS), 0.0), 1)
    if extra is not None:
        total += tl.load(extra + route, route < routes, 0.0)
    tl.store(out + route, (total * scale).to(out.dtype.element_ty), route < routes)


@triton.jit(do_not_specialize=["map_size", "table_rows"])
def route_dots(
    tokens, stride, table, table_stride, table_rows, ids, id_map, map_size, scale, out,
    H: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out[route] = scale * (its token's row . the row of `table` that it names); 0 with none."""
    await_inputs(PDL)
    route = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + route).to(tl.int64)
    if id_map is not None:
        row = tl.load(id_map + row, (row >= 0) & (row < map_size), -1).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, H, BLOCK):
        column = first + tl.arange(0, BLOCK)
        live = (column < H) & (row >= 0) & (row < table_rows)
        left = tl.load(tokens + route // TOP_K * stride + column, live, 0.0).to(tl.float32)
        total += left * tl.load(table + row * table_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + route, (tl.sum(total, 0) * scale).to(out.dtype.element_ty))


@triton.jit
def group_sums(
    values, stride, offsets, order, weights, scale, out,
    N: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """out[group] = scale * the sum of its rows. With `order`, a row is a route's weighted token."""
    await_inputs(PDL)
    BLOCKS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    group = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(offsets + group + 1)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.load(offsets + group), end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        source, weight = row, 1.0
        if order is not None:
            route = tl.load(order + row, row < end, 0)
            source, weight = route // TOP_K, tl.load(weights + route, row < end, 0.0).to(tl.float32)
        pointers = values + source.to(tl.int64) * stride + column[None, :]
        total += weight * tl.load(pointers, (row < end) & (column < N)[None, :], 0.0).to(tl.float32)
    result = (tl.sum(total, 0) * scale).to(out.dtype.element_ty)
    tl.store(out + group * N + column, result, column < N)


@triton.jit(do_not_specialize=["rows"])
def group_offsets(ends, rows, offsets, G: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr):
    """Zero and then each group's end row, read as the grouped GEMM's scheduler reads them."""
    await_inputs(PDL)
    starts, sizes = _load_groups(ends, rows, G, BINS)
    group = tl.arange(0, BINS)
    tl.store(offsets + 1 + group, starts + sizes, group < G)
    tl.store(offsets, 0)
