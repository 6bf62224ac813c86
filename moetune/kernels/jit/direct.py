"""The layer for a few routes, as matrix-vector products: two launches and no sort.

A program takes a few weight rows and splits their length among its threads, so even one token
fills the GPU. Quantised weights are widened, and the activations are not quantised. SIDE is the
side of block FP8's blocks, and 0 for other formats.
"""

import triton
import triton.language as tl

from moetune.kernels.jit.activation import activate
from moetune.kernels.jit.cache import prefetch
from moetune.kernels.jit.common import await_inputs, load_experts
from moetune.kernels.jit.packed import scale_values, word_products
from moetune.kernels.jit.row_terms import with_row_terms

RUN = tl.constexpr(8)  # neighbouring weights that one thread takes
_PREFETCH_BYTES = tl.constexpr(128)
_EARLY_BYTES = tl.constexpr(2048)  # of each row


@triton.jit
def _products(
    x_rows,
    w_rows,
    scale_rows,
    stride_k,
    live,
    first_k,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SIDE: tl.constexpr,
):
    """One step of each pair of rows' dot product, summed within each thread only."""
    # A fixed RUN gives x and w the same layout even if their types differ, so none is converted.
    k = first_k + tl.max_contiguous(tl.arange(0, BLOCK_K), RUN)[None, None, :]
    inside = live if K % BLOCK_K == 0 else live & (k < K)
    w = tl.load(w_rows + k.to(tl.int64) * stride_k, inside, 0.0, eviction_policy="evict_first")
    x = tl.load(x_rows + k, inside, 0.0).to(tl.float32)
    if scale_rows is not None:
        BLOCKS: tl.constexpr = BLOCK_K // SIDE
        block = first_k // SIDE + tl.arange(0, BLOCKS)[None, None, :]
        scale = tl.load(scale_rows + block, live & (block < K // SIDE), 0.0)
        x = x.reshape(x.shape[0], 1, BLOCKS, SIDE) * scale[:, :, :, None]
        x = x.reshape(w.shape[0], 1, BLOCK_K)
    return tl.sum((w.to(tl.float32) * x).reshape(w.shape[0], w.shape[1], BLOCK_K // RUN, RUN), 3)


@triton.jit
def _load_beside_x(pointers, live):
    """Load [sets, rows, words], each by the thread that holds that word's values of x.

    Triton spreads a flat tensor over the threads in its own order, and any other as it sees fit.
    """
    pointers, live = tl.broadcast(pointers, live)
    pointers, live = pointers.permute(1, 0, 2), live.permute(1, 0, 2)
    flat = tl.load(pointers.ravel(), live.ravel(), 0)
    return flat.reshape(pointers.shape).permute(1, 0, 2)


@triton.jit
def _packed_products(
    x_rows, w_rows, b_scale, b_zero, row, stride_k, live, first_k,
    K: tl.constexpr, BLOCK_K: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr,
    WORDS: tl.constexpr,
):  # fmt: skip
    """As `_products`, for 4-bit weights. `row` numbers their rows among those of all experts.

    WORDS says that a row's bytes can be loaded four at a time.
    """
    word = first_k // RUN + tl.arange(0, BLOCK_K // RUN)[None, None, :]
    inside = live if K % BLOCK_K == 0 else live & (word < K // RUN)
    if WORDS:
        as_words = w_rows.to(tl.pointer_type(tl.int32))
        words = _load_beside_x(as_words + word, inside)
    else:
        words = 0
        for byte in tl.static_range(4):
            pointers = w_rows + (4 * word + byte).to(tl.int64) * stride_k
            words |= _load_beside_x(pointers, inside).to(tl.int32) << 8 * byte
    k = first_k + tl.max_contiguous(tl.arange(0, BLOCK_K), RUN)[None, None, :]
    x = tl.load(x_rows + k, live if K % BLOCK_K == 0 else live & (k < K), 0.0).to(tl.float32)
    x = x.reshape(x.shape[0], 1, BLOCK_K // RUN, RUN)
    group = row * (K // GROUP) + word // (GROUP // RUN)
    zero = None if b_zero is None else _load_beside_x(b_zero + group, inside)
    scale = scale_values(_load_beside_x(b_scale + group, inside), CODE)
    return word_products(words, x, zero, CODE) * scale


@triton.jit
def _row_of(position, route, live):
    return (route if position is None else tl.load(position + route, live, 0)).to(tl.int64)


@triton.jit
def multiply_up(
    a, b, c, b_scale, b_zero, b_factor, b_bias, position, expert, route, column,
    stride_a, stride_be, stride_bn, stride_bk,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr, FACTORS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    """Compute and store WIDTH activated values of one route, from `column` on."""
    HALVES: tl.constexpr = 2 if GATED else 1
    n = column + tl.arange(0, WIDTH)
    first = tl.arange(0, HALVES)[:, None, None] * N
    # Rows past N wrap around, which is cheaper than a mask. Their results are never stored.
    rows = (first + (n if N % WIDTH == 0 else n % N)[None, :, None]).to(tl.int64)
    if INTERLEAVED:
        rows = 2 * (rows - first) + first // N
    w_rows = b + expert * stride_be + rows * stride_bn
    scale_rows = None
    if SIDE > 0:
        block_row = (expert * HALVES * N + first + column) // SIDE
        scale_rows = b_scale + block_row * (K // SIDE)
    x_row = a + (route // TOP_K).to(tl.int64) * stride_a
    sums = tl.zeros([HALVES, WIDTH, BLOCK_K // RUN], tl.float32)
    live = tl.full([1, 1, 1], True, tl.int1)
    if b_bias is not None:  # loaded now, it arrives while the weights do
        bias = with_row_terms(0.0, None, b_bias, expert, rows, True, HALVES * N, FACTORS)
    for first_k in range(0, K, BLOCK_K):
        if CODE == "":
            sums += _products(x_row, w_rows, scale_rows, stride_bk, live, first_k, K, BLOCK_K, SIDE)
        else:
            sums += _packed_products(
                x_row, w_rows, b_scale, b_zero, expert * HALVES * N + rows, stride_bk, live,
                first_k, K, BLOCK_K, CODE, GROUP, WORDS,
            )  # fmt: skip
    totals = tl.sum(sums, 2)
    if b_factor is not None:
        own = rows.reshape(HALVES, WIDTH)
        totals = with_row_terms(totals, b_factor, None, expert, own, True, HALVES * N, FACTORS)
    if b_bias is not None:
        totals += bias.reshape(HALVES, WIDTH)
    if GATED:
        gate, up = totals.T.split()
        result = activate(gate, up, ACTIVATION)
    else:
        result = activate(totals.reshape(WIDTH), None, ACTIVATION)
    row = _row_of(position, route, True)
    tl.store(c + row * N + n, result.to(c.dtype.element_ty), n < N)


@triton.jit(do_not_specialize=["map_size", "routes"])
def direct_up(
    a, b, c, b_scale, b_zero, b_factor, b_bias, position, ids, expert_map, map_size, routes,
    stride_a, stride_be, stride_bn, stride_bk,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr, FACTORS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, SIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """c[row of route] = activation(a[token] @ b[expert].T). With no `position`, row is route."""
    # Neighbouring programs take different routes, so that two routes of one expert read its
    # weights at the same time.
    route, column = tl.program_id(0) % routes, tl.program_id(0) // routes * WIDTH
    if PDL:
        prefetch(ids + route, column == 0)
    await_inputs(PDL)
    expert = load_experts(ids, expert_map, map_size, route, True, E).to(tl.int64)
    if expert < E:
        multiply_up(
            a, b, c, b_scale, b_zero, b_factor, b_bias, position, expert, route, column,
            stride_a, stride_be, stride_bn, stride_bk, N, K, TOP_K, ACTIVATION, GATED, INTERLEAVED,
            CODE, GROUP, WORDS, FACTORS, WIDTH, BLOCK_K, SIDE,
        )  # fmt: skip


@triton.jit(do_not_specialize=["map_size", "tokens"])
def direct_down(
    a, b, c, b_scale, b_zero, b_factor, b_bias, position, ids, expert_map, map_size,
    weights, scale, tokens, stride_be, stride_bn, stride_bk,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr, FACTORS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, SIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """c[token] = the weighted sum over its routes of a[row of route] @ b[expert].T.

    It reads `ids` before it waits, so the kernel before must have awaited or published them.
    """
    token, column = tl.program_id(0) % tokens, tl.program_id(0) // tokens * WIDTH
    n = column + tl.arange(0, WIDTH)
    rows = (n if N % WIDTH == 0 else n % N)[None, :, None].to(tl.int64)
    total = tl.zeros([SLOTS, WIDTH, BLOCK_K // RUN], tl.float32)
    for first_slot in range(0, TOP_K, SLOTS):
        slot = first_slot + tl.arange(0, SLOTS)[:, None, None]
        route = token * TOP_K + slot
        expert = load_experts(ids, expert_map, map_size, route, slot < TOP_K, E).to(tl.int64)
        live = expert < E
        weight = tl.load(weights + route, live, 0.0).to(tl.float32)
        if scale is not None:
            weight *= scale
        w_rows = b + expert * stride_be + rows * stride_bn
        scale_rows = None
        if SIDE > 0:
            scale_rows = b_scale + (expert * N + column) // SIDE * (K // SIDE)
        owner = tl.minimum(expert, E - 1)  # whose terms a dropped route reads, and then discards
        if b_bias is not None:
            bias = with_row_terms(0.0, None, b_bias, owner, rows, live, N, FACTORS)
            # A row's sum is spread over its threads, and only one of them adds the bias.
            total += tl.where(tl.arange(0, BLOCK_K // RUN)[None, None, :] == 0, weight * bias, 0.0)
        if b_factor is not None:
            weight = with_row_terms(weight, b_factor, None, owner, rows, False, N, FACTORS)
            weight = tl.where(live, weight, 0.0)
        if PDL and WORDS:
            # These weights are so few that they can arrive while the kernel before still runs.
            for first in tl.static_range(0, min(K // 2, _EARLY_BYTES), 4 * _PREFETCH_BYTES):
                byte = first + tl.arange(0, 4)[None, None, :] * _PREFETCH_BYTES
                prefetch(w_rows + byte, live & (byte < K // 2))
        await_inputs(PDL)
        x_rows = a + _row_of(position, route, live) * K
        for first_k in range(0, K, BLOCK_K):
            if CODE == "":
                total += weight * _products(
                    x_rows, w_rows, scale_rows, stride_bk, live, first_k, K, BLOCK_K, SIDE
                )
            else:
                total += weight * _packed_products(
                    x_rows, w_rows, b_scale, b_zero, owner * N + rows, stride_bk, live,
                    first_k, K, BLOCK_K, CODE, GROUP, WORDS,
                )  # fmt: skip
    result = tl.sum(tl.sum(total, 2), 0).to(c.dtype.element_ty)
    tl.store(c + token.to(tl.int64) * N + n, result, n < N)
