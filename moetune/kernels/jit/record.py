"""Appends a call's expert ids to a ring in host memory. Unlike Python, it runs in a CUDA graph."""

import triton
import triton.language as tl

from moetune.kernels.jit.common import load_experts


@triton.jit(do_not_specialize=["map_size", "routes"])
def record_routes(
    ids,
    expert_map,
    map_size,
    routes,
    ring,
    written,
    E: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For one program. `written` counts the routes so far. Ids are local, or -1."""
    start = tl.load(written)
    for first in range(0, routes, BLOCK):
        route = first + tl.arange(0, BLOCK)
        expert = load_experts(ids, expert_map, map_size, route, route < routes, E)
        place = (start + route) % CAPACITY
        tl.store(ring + place, tl.where(expert < E, expert, -1), mask=route < routes)
    tl.debug_barrier()  # every thread must have read the old count
    tl.store(written, start + routes)
