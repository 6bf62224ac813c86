"""The direct down kernel for 4-bit weights on Hopper, which multiplies on the tensor cores.

These designs were measured on an H100, and did not pay:

- An up kernel of this kind. It was 4% faster at best, and could not route.
- Tiles of 32 rows.
- Having the up kernel prefetch these weights, or its own.
"""

from moetune.kernels.jit.cache import LINE_BYTES, prefetch
from moetune.kernels.jit.common import await_inputs, load_experts
from moetune.kernels.jit.row_terms import with_row_terms
from moetune.kernels.jit.run_products import ROWS, RUN, dot_products, indices
from moetune.kernels.triton_api import gl, gluon

_EARLY_BYTES = gl.constexpr(2048)  # of each row


@gluon.jit
def _prefetch_rows(words, scales, live, K: gl.constexpr, GROUP: gl.constexpr):
    """Both point at the starts of rows."""
    LINES: gl.constexpr = 4 * gl.num_warps() // words.shape[0]  # one to a thread
    LINE_SCALES: gl.constexpr = 8 * LINE_BYTES // scales.dtype.element_ty.primitive_bitwidth
    _, _, line = indices(words.shape[0], LINES)
    for first in gl.static_range(0, min(K // 2, _EARLY_BYTES), LINES * LINE_BYTES):
        byte = first + line * LINE_BYTES
        prefetch(words + byte // 4, live & (byte < K // 2))
    prefetch(scales + line * LINE_SCALES, live & (line * LINE_SCALES < K // GROUP))


@gluon.jit(do_not_specialize=["map_size", "tokens"])
def widening_down(
    a, b, c, b_scale, b_zero, b_factor, b_bias, position, ids, expert_map, map_size,
    weights, scale, tokens, stride_be, stride_bn,
    E: gl.constexpr, N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr, SLOTS: gl.constexpr,
    CODE: gl.constexpr, GROUP: gl.constexpr, FACTORS: gl.constexpr,
    BLOCK_K: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As `direct_down`, for two sets of ROWS columns. b is words, and its strides count runs."""
    token, column = gl.program_id(0) % tokens, gl.program_id(0) // tokens * 2 * ROWS
    slot, row, _ = indices(SLOTS, BLOCK_K // RUN)
    # Rows past N wrap around, which is cheaper than a mask. Their results are never stored.
    upper, lower = (column + row) % N, (column + ROWS + row) % N
    upper_total = gl.zeros_like(slot + row).to(gl.float32)
    lower_total = upper_total
    for first_slot in range(0, TOP_K, SLOTS):
        route = token * TOP_K + first_slot + slot
        expert = load_experts(ids, expert_map, map_size, route, first_slot + slot < TOP_K, E)
        live = expert < E
        expert = gl.minimum(expert, E - 1).to(gl.int64)  # a dropped route reads only its terms
        weight = gl.load(weights + route, live, 0.0).to(gl.float32)
        if scale is not None:
            weight *= scale
        numbers = expert * N + upper, expert * N + lower
        words = (
            b + 4 * (expert * stride_be + upper.to(gl.int64) * stride_bn),
            b + 4 * (expert * stride_be + lower.to(gl.int64) * stride_bn),
        )
        if PDL:  # these are so few that they can arrive while the kernel before still runs
            for half in gl.static_range(2):
                _prefetch_rows(words[half], b_scale + numbers[half] * (K // GROUP), live, K, GROUP)
        if b_bias is not None:  # loaded now, they arrive while the weights do
            upper_bias = with_row_terms(0.0, None, b_bias, expert, upper, True, N, FACTORS)
            lower_bias = with_row_terms(0.0, None, b_bias, expert, lower, True, N, FACTORS)
        await_inputs(PDL)
        x_row = route if position is None else gl.load(position + route, live, 0)
        scaling = (b_scale,) if b_zero is None else (b_scale, b_zero)
        upper_sum, lower_sum = dot_products(
            a + x_row.to(gl.int64) * K, words, scaling, numbers, live, K, BLOCK_K, CODE, GROUP
        )
        upper_sum = with_row_terms(upper_sum, b_factor, None, expert, upper, True, N, FACTORS)
        lower_sum = with_row_terms(lower_sum, b_factor, None, expert, lower, True, N, FACTORS)
        if b_bias is not None:
            upper_sum += upper_bias
            lower_sum += lower_bias
        upper_total += gl.where(live, weight * upper_sum, 0.0)
        lower_total += gl.where(live, weight * lower_sum, 0.0)
    for half in gl.static_range(2):
        n = column + half * ROWS + row
        result = gl.sum((upper_total, lower_total)[half], 0)[None, :, :]
        gl.store(c + token.to(gl.int64) * N + n, result.to(c.dtype.element_ty), n < N)
