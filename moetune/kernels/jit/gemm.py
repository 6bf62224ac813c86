"""The portable grouped GEMM: c[row] = activation(a[source of row] @ b[expert of row].T)."""

import triton
import triton.language as tl

from moetune.kernels.jit.activation import activate
from moetune.kernels.jit.common import await_inputs, load_experts, to_fp8
from moetune.kernels.jit.packed import widen
from moetune.kernels.jit.row_terms import with_row_terms
from moetune.kernels.jit.tiles import USED, load_destinations, locate, zero_unused
from moetune.targets.native import limits

INLINE_ROUTES = tl.constexpr(limits.INLINE_ROUTES)
# Before an activation's name, this asks for the instructions that the Hopper kernels use for it.
AS_ON_HOPPER = tl.constexpr("ptx ")


@triton.constexpr_function
def _without_prefix(activation):
    return activation.removeprefix(AS_ON_HOPPER.value)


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


@triton.jit
def _load_weights(
    b, strides, expert, column, first_k,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, B_ROWS: tl.constexpr, K: tl.constexpr,
    EVEN_N: tl.constexpr, TMA: tl.constexpr, K_MAJOR: tl.constexpr,
):  # fmt: skip
    """[WIDTH, BLOCK_K] elements of the expert's matrix, as they are stored."""
    EVEN_K: tl.constexpr = K // BLOCK_K * BLOCK_K == K
    if not TMA:
        n = column + tl.arange(0, WIDTH)[:, None]
        if not EVEN_N:
            # Rows past the end wrap around, which is cheaper than a mask. Nothing stores them.
            n %= B_ROWS
        k = first_k + tl.arange(0, BLOCK_K)[None, :]
        pointer = b + expert.to(tl.int64) * strides[0] + n.to(tl.int64) * strides[1]
        pointer += k.to(tl.int64) * strides[2]
        w = tl.load(pointer) if EVEN_K else tl.load(pointer, mask=k < K, other=0.0)
    elif K_MAJOR:
        w = b.load([expert, column, first_k]).reshape(WIDTH, BLOCK_K)
    else:
        w = b.load([expert, first_k, column]).reshape(BLOCK_K, WIDTH).T
    return w


@triton.jit
def _accumulate(
    acc, x, x_scale, b, b_scale, b_zero, strides, expert, column, first_k,
    B_ROWS: tl.constexpr, K: tl.constexpr, EVEN_N: tl.constexpr,
    TMA: tl.constexpr, K_MAJOR: tl.constexpr, SWAP: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Add x times one block of the expert's weights."""
    WIDTH: tl.constexpr = acc.shape[0] if SWAP else acc.shape[1]
    BLOCK_K: tl.constexpr = x.shape[1]
    PER_ELEMENT: tl.constexpr = 1 if CODE == "" else 2
    w = _load_weights(
        b, strides, expert, column, first_k // PER_ELEMENT,
        WIDTH, BLOCK_K // PER_ELEMENT, B_ROWS, K // PER_ELEMENT, EVEN_N, TMA, K_MAJOR,
    )  # fmt: skip
    if CODE != "":
        n = column + tl.arange(0, WIDTH)
        row = expert.to(tl.int64) * B_ROWS + (n if EVEN_N else n % B_ROWS)
        w = widen(w, b_scale, b_zero, row, first_k, K, CODE, GROUP).to(x.dtype)

    if x_scale is not None:
        # A step is one block of scales: BLOCK_K is a block's side, and WIDTH divides it.
        block_row = expert * (B_ROWS // BLOCK_K) + column // BLOCK_K
        scale = x_scale * tl.load(b_scale + block_row * (K // BLOCK_K) + first_k // BLOCK_K)
        acc += tl.dot(w, x.T) * scale[None, :] if SWAP else tl.dot(x, w.T) * scale[:, None]
    elif x.dtype.is_fp8():
        # Hopper sums FP8 products in few bits, so each step's sum is added in full fp32.
        if SWAP:
            acc = tl.dot(w, x.T, acc, max_num_imprecise_acc=BLOCK_K)
        else:
            acc = tl.dot(x, w.T, acc, max_num_imprecise_acc=BLOCK_K)
    elif SWAP:
        acc = tl.dot(w, x.T, acc, input_precision="ieee")
    else:
        acc = tl.dot(x, w.T, acc, input_precision="ieee")
    return acc


@triton.jit
def _store(
    result, c, c_scale, destinations, row, live, tile_n, split,
    N: tl.constexpr, SPLITS: tl.constexpr, EVICTION: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = result.shape[1]
    column = tile_n * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = live[:, None] & (column < N)
    if c_scale is not None:
        result, scale = to_fp8(result, c.dtype.element_ty)
        tl.store(c_scale + row.to(tl.int64) * (N // WIDTH) + tile_n, scale, mask=live)
    if destinations is None:
        into = c + (row.to(tl.int64) * SPLITS + split)[:, None] * N + column
        tl.store(into, result.to(c.dtype.element_ty), inside, eviction_policy=EVICTION)
    else:
        token, weight = load_destinations(destinations, row, live)
        share = (result * weight[:, None]).to(c.dtype.element_ty)
        tl.atomic_add(c + token.to(tl.int64)[:, None] * N + column, share, inside, sem="relaxed")


@triton.jit(do_not_specialize=["map_size", "routes", "span"])
def grouped_gemm(
    a, b, c, a_scale, b_scale, c_scale, b_zero, b_factor, b_bias, destinations, span,
    tiles, order, ids, expert_map, map_size, routes, position,
    stride_a, stride_be, stride_bn, stride_bk,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, EVICTION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    A_TMA: tl.constexpr, B_TMA: tl.constexpr, B_K_MAJOR: tl.constexpr,
    SWAP: tl.constexpr, PERSISTENT: tl.constexpr, SPLITS: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, FACTORS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ZEROES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """c is [rows, SPLITS, N]. A gated b has 2N rows. With TOP_K > 0, `a` is gathered by token.

    Tiles come from `tiles`, or with no table from `ids`; `position` is then written as well.
    With `c_scale`, c is FP8, quantised for the next GEMM. With `destinations`, c is [tokens, N],
    and each row is weighted and added to its token's.

    `a_scale` has a scale for each step where `b_scale` is given too, and else one for each row.
    An INTERLEAVED b is multiplied as one that is not gated, and c gets half of its N columns.
    """
    await_inputs(PDL)
    strides = (stride_be, stride_bn, stride_bk)
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    TILES_N: tl.constexpr = (N + WIDTH - 1) // WIDTH
    B_ROWS: tl.constexpr = 2 * N if GATED else N
    FUNCTION: tl.constexpr = _without_prefix(ACTIVATION)
    if tiles is None:
        lane = tl.arange(0, INLINE_ROUTES)
        experts = load_experts(ids, expert_map, map_size, lane, lane < routes, E)
        tiles_m = routes
    else:
        tiles_m = tl.load(tiles)
    if ZEROES:
        zero_unused(c, tl.load(tiles + USED), routes, tl.arange(0, 1024), N * SPLITS)

    for piece in tl.range(
        tl.program_id(0), tiles_m * TILES_N * SPLITS, tl.num_programs(0), flatten=PERSISTENT
    ):
        tile, split = piece // SPLITS, piece % SPLITS
        if tiles is None:
            tile_m, tile_n = tile // TILES_N, tile % TILES_N
            expert, start, end = _find_tile(experts, tile_m, E, BLOCK_M)
            depth = tl.where(start < end, K, 0)
            if position is not None:
                tl.store(position + tile_m, tl.where(expert < E, start, -1), mask=tile_n == 0)
        else:
            expert, start, end, tile_n = locate(tiles, tile, tiles_m, span, TILES_N)
            depth = K
        begin = 0
        if SPLITS > 1:
            share = ((K - 1) // (SPLITS * BLOCK_K) + 1) * BLOCK_K
            begin, depth = split * share, tl.minimum(depth, (split + 1) * share)
        row = start + tl.arange(0, BLOCK_M)
        if TOP_K == 0:
            source = row
        elif tiles is None:
            source = _find_routes(experts, expert, tile_m, BLOCK_M) // TOP_K
        else:
            source = tl.load(order + row, mask=row < end, other=0) // TOP_K
        source = source.to(tl.int64)

        column = tile_n * WIDTH
        acc = tl.zeros([WIDTH, BLOCK_M] if SWAP else [BLOCK_M, WIDTH], tl.float32)
        up = acc
        for first_k in range(begin, depth, BLOCK_K):
            if A_TMA:
                x = a.load([start, first_k])
            else:
                k = first_k + tl.arange(0, BLOCK_K)[None, :]
                live = (row < end)[:, None]
                if K % BLOCK_K != 0:
                    live = live & (k < K)
                x = tl.load(a + source[:, None] * stride_a + k, mask=live, other=0.0)
            x_scale = None
            if a_scale is not None and b_scale is not None:
                steps = a_scale + source * (K // BLOCK_K)
                x_scale = tl.load(steps + first_k // BLOCK_K, mask=row < end, other=0.0)
            acc = _accumulate(
                acc, x, x_scale, b, b_scale, b_zero, strides, expert, column, first_k,
                B_ROWS, K, N % WIDTH == 0, B_TMA, B_K_MAJOR, SWAP, CODE, GROUP,
            )  # fmt: skip
            if GATED:
                up = _accumulate(
                    up, x, x_scale, b, b_scale, b_zero, strides, expert, N + column, first_k,
                    B_ROWS, K, N % WIDTH == 0, B_TMA, B_K_MAJOR, SWAP, CODE, GROUP,
                )  # fmt: skip

        if a_scale is not None and b_scale is None:
            row_scale = tl.load(a_scale + source, mask=row < end, other=0.0)
            row_scale = row_scale[None, :] if SWAP else row_scale[:, None]
            acc, up = acc * row_scale, up * row_scale
        if b_factor is not None or b_bias is not None:
            n = column + tl.arange(0, WIDTH)
            n = n[:, None] if SWAP else n[None, :]
            # An empty tile's expert may be E. Of a split sum, the first part takes the bias.
            owner, first = tl.minimum(expert, E - 1), split == 0
            acc = with_row_terms(acc, b_factor, b_bias, owner, n, first, B_ROWS, FACTORS)
            if GATED:
                up = with_row_terms(up, b_factor, b_bias, owner, N + n, first, B_ROWS, FACTORS)

        if INTERLEAVED:
            pairs = (acc.T if SWAP else acc).reshape(BLOCK_M, WIDTH // 2, 2).split()
            result = activate(pairs[0], pairs[1], FUNCTION, FUNCTION != ACTIVATION)
        else:
            result = activate(acc, up if GATED else None, FUNCTION, FUNCTION != ACTIVATION)
            if SWAP:
                result = result.T
        _store(
            result, c, c_scale, destinations, row, row < end, tile_n, split,
            N // 2 if INTERLEAVED else N, SPLITS, EVICTION,
        )  # fmt: skip
