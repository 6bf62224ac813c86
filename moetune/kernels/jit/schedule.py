"""A stable counting sort of routes by expert, and the tile tables that follow from it."""

import triton
import triton.language as tl

from moetune.kernels.jit.cache import LINE_BYTES, set_pinned
from moetune.kernels.jit.common import await_inputs, larger, load_experts
from moetune.kernels.jit.rows import quantize_groups
from moetune.kernels.jit.tiles import PENDING_ROWS, store_destinations, write_tiles

STEP = tl.constexpr(1024)
COUNT_ROWS = tl.constexpr(16)


@triton.jit
def _histogram(ids, expert_map, map_size, first, last, E: tl.constexpr, BINS: tl.constexpr):
    counts = tl.zeros([BINS], tl.int32)
    for start in range(first, last, STEP):
        route = start + tl.arange(0, STEP)
        expert = load_experts(ids, expert_map, map_size, route, route < last, E)
        counts += tl.histogram(tl.where(expert < E, expert, 0), BINS, mask=expert < E)
    return counts


@triton.jit(do_not_specialize=["map_size", "routes", "chunk"])
def count_routes(
    ids, expert_map, map_size, counts, routes, chunk,
    E: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """counts[c, e] = routes of chunk c that go to expert e."""
    await_inputs(PDL)
    first = tl.program_id(0) * chunk
    found = _histogram(ids, expert_map, map_size, first, tl.minimum(first + chunk, routes), E, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


@triton.jit(
    do_not_specialize=[
        "map_size", "routes", "chunk", "chunks", "up_m", "up_granule", "down_m", "down_granule",
        "writers", "pinned_lines", "top_k", "groups", "parts",
    ]
)  # fmt: skip
def sort_routes(
    ids, expert_map, map_size, counts, routes, chunk, chunks,
    position, order, up_tiles, up_m, up_granule, down_tiles, down_m, down_granule, writers,
    expert_starts, expert_sizes, expert_offsets, pinned, pinned_lines,
    weights, scale, top_k, destinations, hidden, stride, groups, values, scales, pending, parts,
    E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr,
    PER_ROW: tl.constexpr, GROUPS: tl.constexpr, SIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """position[route] = its row once sorted (or -1), order[row] = its route.

    With chunks == 0 nothing was counted beforehand, and every program counts all routes itself.

    Each of the first programs places BLOCK routes. They write the tile tables too, unless `writers`
    further programs write each table beside them. With `hidden`, the last programs quantise the
    tokens meanwhile, and `pinned` is their result.
    """
    await_inputs(PDL)
    placers = tl.cdiv(routes, BLOCK)
    programs = placers if writers is None else placers + 2 * writers
    if hidden is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.program_id(0) >= programs:
            block = tl.program_id(0) - programs
            held = None if pinned is None else pinned_lines * (LINE_BYTES // SIDE)
            quantize_groups(
                hidden, stride, groups, values, scales, block, PER_ROW, GROUPS, SIDE, held
            )
            return
    first = tl.program_id(0) * BLOCK
    if writers is not None:
        first = tl.where(tl.program_id(0) < placers, first, 0)
    lane = tl.arange(0, BLOCK)
    bins = tl.arange(0, BINS)
    expert = load_experts(ids, expert_map, map_size, first + lane, first + lane < routes, E)

    own_chunk = first // chunk
    before = _histogram(ids, expert_map, map_size, own_chunk * chunk, first, E, BINS)
    if chunks == 0:
        sizes = before + _histogram(ids, expert_map, map_size, first, routes, E, BINS)
    else:
        all_rows = tl.zeros([COUNT_ROWS, BINS], tl.int32)
        earlier_rows = tl.zeros([COUNT_ROWS, BINS], tl.int32)
        for start in range(0, chunks, COUNT_ROWS):
            row = start + tl.arange(0, COUNT_ROWS)[:, None]
            found = tl.load(counts + row * BINS + bins[None, :], mask=row < chunks, other=0)
            all_rows += found
            earlier_rows += tl.where(row < own_chunk, found, 0)
        sizes = tl.sum(all_rows, 0)
        before += tl.sum(earlier_rows, 0)
    starts = tl.cumsum(sizes, 0) - sizes

    if writers is not None:  # noqa: SIM102 (as above)
        if tl.program_id(0) >= placers:
            is_up = tl.program_id(0) < placers + writers
            write_tiles(
                tl.where(is_up, up_tiles, down_tiles), starts, sizes,
                tl.where(is_up, up_m, down_m), tl.where(is_up, up_granule, down_granule),
                tl.where(is_up, placers, placers + writers), writers, BINS, RAGGED,
            )  # fmt: skip
            if pinned is not None and hidden is None:
                set_pinned(pinned, pinned_lines, True)
            return

    ahead = (expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])
    local = expert < E
    sorted_row = tl.gather(starts + before, tl.where(local, expert, 0), 0)
    sorted_row += tl.sum(ahead.to(tl.int32), 0)
    tl.store(position + first + lane, tl.where(local, sorted_row, -1), mask=first + lane < routes)

    if order is not None:
        tl.store(order + sorted_row, first + lane, mask=local)
    if order is not None and writers is None:
        write_tiles(up_tiles, starts, sizes, up_m, up_granule, 0, placers, BINS, RAGGED)
        write_tiles(down_tiles, starts, sizes, down_m, down_granule, 0, placers, BINS, RAGGED)
    if expert_starts is not None:  # noqa: SIM102 (as above)
        if tl.program_id(0) == 0:
            tl.store(expert_starts + bins, starts, mask=bins < E)
            tl.store(expert_sizes + bins, sizes, mask=bins < E)
            tl.store(expert_offsets + 1 + bins, starts + sizes, mask=bins < E)
            tl.store(expert_offsets, 0)
    if destinations is not None:
        weight = tl.load(weights + first + lane, mask=local)
        if scale is not None:
            weight = weight.to(tl.float32) * scale
        store_destinations(destinations, sorted_row, (first + lane) // top_k, weight, local)
    if pending is not None:
        row = first + PENDING_ROWS * tl.arange(0, BLOCK // PENDING_ROWS)
        rows = tl.minimum(tl.sum(sizes, 0) - row, PENDING_ROWS)
        tl.store(pending + row // PENDING_ROWS, rows * parts, mask=rows > 0)
    if pinned is not None and hidden is None:
        set_pinned(pinned, pinned_lines, True)


@triton.jit
def _load_groups(ends, rows, G: tl.constexpr, BINS: tl.constexpr):
    """Group starts and sizes. Ends that fall back or pass `rows` are clamped, never followed."""
    group = tl.arange(0, BINS)
    end = tl.load(ends + group, mask=group < G, other=0)
    start = tl.load(ends + group - 1, mask=(group > 0) & (group <= G), other=0)
    end = tl.associative_scan(tl.minimum(tl.maximum(end, 0), rows).to(tl.int32), 0, larger)
    start = tl.associative_scan(tl.minimum(tl.maximum(start, 0), rows).to(tl.int32), 0, larger)
    return start, end - start


@triton.jit(do_not_specialize=["rows", "block_m", "granule"])
def tile_groups(
    ends, rows, tiles, block_m, granule, G: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr
):
    """The tile table of G groups, equal ones if `ends` is None."""
    await_inputs(PDL)
    if ends is None:
        group = tl.arange(0, BINS)
        starts, sizes = group * (rows // G), tl.where(group < G, rows // G, 0)
    else:
        starts, sizes = _load_groups(ends, rows, G, BINS)
    write_tiles(tiles, starts, sizes, block_m, granule, 0, tl.num_programs(0), BINS)


@triton.jit(do_not_specialize=["rows", "block_m", "max_tiles"])
def list_tiles(
    offsets, rows, block_m, tile_experts, tile_rows, total_tiles, max_tiles,
    E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each tile's expert and its first row within that expert; -1 and 0 past the last tile."""
    _, sizes = _load_groups(offsets + 1, rows, E, BINS)
    counts = tl.cdiv(sizes, block_m)
    total = tl.sum(counts, 0)
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    passed = tl.cumsum(counts, 0)[None, :] <= tile[:, None]
    index = tile - tl.sum(tl.where(passed, counts[None, :], 0), 1)
    expert = tl.sum(passed.to(tl.int32), 1)
    tl.store(tile_experts + tile, tl.where(tile < total, expert, -1), mask=tile < max_tiles)
    tl.store(tile_rows + tile, tl.where(tile < total, index * block_m, 0), mask=tile < max_tiles)
    if tl.program_id(0) == 0:
        tl.store(total_tiles, total)
