"""The portable grouped GEMM: c[row] = activation(a[source of row] @ b[expert of row].T)."""

import triton
import triton.language as tl

from moetune.kernels.jit.common import activate, await_inputs, load_experts, load_tile, split_tile

INLINE_ROUTES = tl.constexpr(64)


@triton.jit
def _find_tile(experts, route, E: tl.constexpr, BLOCK_M: tl.constexpr):
    """Scheduling without a table: the tile that begins at `route`, empty if none does."""
    lane = tl.arange(0, INLINE_ROUTES)
    expert = tl.sum(tl.where(lane == route, experts, 0), 0)
    same = experts == expert
    first = tl.sum((experts < expert).to(tl.int32), 0)
    rank = tl.sum((same & (lane < route)).to(tl.int32), 0)
    begins = (expert < E) & (rank % BLOCK_M == 0)
    return expert, first + rank, first + tl.where(begins, tl.sum(same.to(tl.int32), 0), rank)


@triton.jit
def _find_routes(experts, expert, route, BLOCK_M: tl.constexpr):
    """The expert's next BLOCK_M routes, from `route` on."""
    lane = tl.arange(0, INLINE_ROUTES)
    same = (experts == expert) & (lane >= route)
    slot = tl.where(same, tl.cumsum(same.to(tl.int32), 0) - 1, -1)
    return tl.sum(tl.where(slot[None, :] == tl.arange(0, BLOCK_M)[:, None], lane[None, :], 0), 1)


@triton.jit(do_not_specialize=["map_size", "routes"])
def grouped_gemm(
    a, b, c, a_scale, b_scale, tiles, order, ids, expert_map, map_size, routes, position,
    stride_a, stride_be, stride_bn, stride_bk,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    A_TMA: tl.constexpr, B_TMA: tl.constexpr, B_K_MAJOR: tl.constexpr,
    SWAP: tl.constexpr, PERSISTENT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """c is [rows, N]. A gated b has 2N rows. With TOP_K > 0, rows of `a` are gathered by token.

    Tiles come from `tiles`, or with no table from `ids`; `position` is then written as well.
    """
    await_inputs(PDL)
    HALF: tl.constexpr = BLOCK_N // 2
    WIDTH: tl.constexpr = HALF if GATED else BLOCK_N
    TILES_N: tl.constexpr = (N + WIDTH - 1) // WIDTH
    B_ROWS: tl.constexpr = 2 * N if GATED else N
    if tiles is None:
        lane = tl.arange(0, INLINE_ROUTES)
        experts = load_experts(ids, expert_map, map_size, lane, lane < routes, E)
        tiles_m = routes
    else:
        tiles_m = tl.load(tiles)

    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), flatten=PERSISTENT
    ):
        tile_m, tile_n = split_tile(tile, tiles_m, TILES_N)
        if tiles is None:
            expert, start, end = _find_tile(experts, tile_m, E, BLOCK_M)
            depth = tl.where(start < end, K, 0)
            if position is not None:
                tl.store(position + tile_m, tl.where(expert < E, start, -1), mask=tile_n == 0)
        else:
            expert, start, end = load_tile(tiles, tile_m)
            depth = K
        row = start + tl.arange(0, BLOCK_M)
        if TOP_K == 0:
            source = row
        elif tiles is None:
            source = _find_routes(experts, expert, tile_m, BLOCK_M) // TOP_K
        else:
            source = tl.load(order + row, mask=row < end, other=0) // TOP_K
        source = source.to(tl.int64)

        # Weight rows past N are clamped, not masked: their columns are never stored.
        column = tile_n * WIDTH
        second = column + (N if GATED else HALF)
        n = tl.arange(0, BLOCK_N)
        b_row = tl.where(n < HALF, column + n, second + n - HALF) if GATED else column + n
        if N % WIDTH != 0:
            b_row = tl.minimum(b_row, B_ROWS - 1)

        if SWAP:
            acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        else:
            acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first_k in range(0, depth, BLOCK_K):
            k = first_k + tl.arange(0, BLOCK_K)[None, :]
            if A_TMA:
                x = a.load([start, first_k])
            else:
                live = (row < end)[:, None]
                if K % BLOCK_K != 0:
                    live = live & (k < K)
                x = tl.load(a + source[:, None] * stride_a + k, mask=live, other=0.0)
            if not B_TMA:
                pointer = b + expert.to(tl.int64) * stride_be + k.to(tl.int64) * stride_bk
                pointer += b_row.to(tl.int64)[:, None] * stride_bn
                w = tl.load(pointer) if K % BLOCK_K == 0 else tl.load(pointer, k < K, other=0.0)
            elif GATED:
                w = b.load([2 * expert, column, first_k]).reshape(BLOCK_N, BLOCK_K)
            elif B_K_MAJOR:
                w = b.load([expert, column, first_k]).reshape(BLOCK_N, BLOCK_K)
            else:
                w = b.load([expert, first_k, column]).reshape(BLOCK_K, BLOCK_N).T

            if b_scale is not None:
                STEPS: tl.constexpr = K // BLOCK_K
                step = first_k // BLOCK_K
                x_scale = tl.load(a_scale + source * STEPS + step, mask=row < end, other=0.0)
                scales = b_scale + expert * (B_ROWS // BLOCK_K * STEPS) + step
                low = tl.load(scales + column // BLOCK_K * STEPS)
                high = tl.load(scales + tl.minimum(second, B_ROWS - 1) // BLOCK_K * STEPS)
                if SWAP:
                    scale = tl.where(n[:, None] < HALF, x_scale * low, x_scale * high)
                    acc += tl.dot(w, x.T) * scale
                else:
                    x_scale = x_scale[:, None]
                    acc += tl.dot(x, w.T) * tl.where(n < HALF, x_scale * low, x_scale * high)
            elif SWAP:
                acc = tl.dot(w, x.T, acc, input_precision="ieee")
            else:
                acc = tl.dot(x, w.T, acc, input_precision="ieee")

        result = acc.T if SWAP else acc
        if GATED:
            gate, up = result.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
            result = activate(gate, ACTIVATION) * up
        else:
            result = activate(result, ACTIVATION)
        out_column = column + tl.arange(0, WIDTH)[None, :]
        tl.store(
            c + row.to(tl.int64)[:, None] * N + out_column,
            result.to(c.dtype.element_ty),
            mask=(row < end)[:, None] & (out_column < N),
        )
