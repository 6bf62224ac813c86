"""The direct up kernel that also routes, so that a few tokens need no top-k launch.

Its first programs run the top-k kernel, for the down kernel. The others do not wait for them: each
finds the one expert that it needs. Every warp does so for itself, with a lane to each of 32 logits,
since a search that warps shared would need a barrier in each round.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moetune.kernels.jit.cache import prefetch
from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.direct import multiply_up
from moetune.kernels.jit.topk import TAKEN, route_tokens

_LANES = tl.constexpr(32)
_ID_MASK = tl.constexpr(0xFFF)  # bits that are zero in any 16-bit float that is widened to fp32


@triton.jit
def _keys(logits, CHOICES: tl.constexpr):
    """For each run of 32 logits, integers in the order that the top-k kernel gives them.

    The keys of 16-bit logits hold their ids too, so that no two are equal.
    """
    PACKED: tl.constexpr = logits.dtype.element_ty.primitive_bitwidth == 16
    keys = ()
    for first in tl.static_range(0, CHOICES, _LANES):
        expert = first + tl.arange(0, _LANES)
        if first + _LANES <= CHOICES:
            x = tl.load(logits + expert).to(tl.float32)
        else:
            x = tl.load(logits + expert, expert < CHOICES, float("-inf")).to(tl.float32)
        # NaN counts as minus infinity, and adding zero makes the two zeros one.
        bits = (tl.where(x > float("-inf"), x, float("-inf")) + 0.0).to(tl.int32, bitcast=True)
        if PACKED:
            key = (bits ^ (bits >> 31 & 0x7FFFFFFF - _ID_MASK)) - expert
        else:
            key = bits ^ (bits >> 31 & 0x7FFFFFFF)
        keys = keys + (key,)  # noqa: RUF005 (Triton has no starred expressions)
    return keys


@triton.jit
def _ranked_among_distinct(keys, rank):
    """Step down from key to key. As an unsigned difference, the next one below is the farthest."""
    last = tl.full([], TAKEN, tl.int32)
    for _ in tl.range(rank + 1, loop_unroll_factor=1):
        farthest = (keys[0] - last).to(tl.uint32)
        for run in tl.static_range(1, len(keys)):
            farthest = tl.maximum(farthest, (keys[run] - last).to(tl.uint32))
        last += tl.max(farthest, 0).to(tl.int32)
    return -last & _ID_MASK


@triton.jit
def _ranked_among_ties(keys, rank):
    """Take the best out, again and again. Of equal keys, the lowest id goes first."""
    lane = tl.arange(0, _LANES)
    best = 0
    for _ in tl.range(rank + 1, loop_unroll_factor=1):
        largest, holder = keys[0], lane
        for run in tl.static_range(1, len(keys)):
            holder = tl.where(keys[run] > largest, lane + run * _LANES, holder)
            largest = tl.maximum(largest, keys[run])
        best = tl.min(tl.where(largest == tl.max(largest, 0), holder, _ID_MASK), 0)
        left = ()
        for run in tl.static_range(len(keys)):
            key = tl.where(lane + run * _LANES == best, TAKEN, keys[run])
            left = left + (key,)  # noqa: RUF005
        keys = left
    return best


@triton.jit
def _local_expert(logits, rank, expert_map, CHOICES: tl.constexpr):
    """This rank's id of the expert with `rank` better ones before it."""
    if logits.dtype.element_ty.primitive_bitwidth == 16:
        expert = _ranked_among_distinct(_keys(logits, CHOICES), rank)
    else:
        expert = _ranked_among_ties(_keys(logits, CHOICES), rank)
    return (expert if expert_map is None else tl.load(expert_map + expert)).to(tl.int64)


@triton.jit
def _publish_routes(
    gating, stride, padding, weights, ids, tokens,
    CHOICES: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, SLOTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    if PDL:
        gdc_wait()
    route_tokens(
        gating, stride, None, weights, ids, tokens,
        CHOICES, TOP_K, True, RENORMALIZE, 1, 1, BLOCK_T, BLOCK_E, SLOTS, False,
    )  # fmt: skip
    if padding is not None:
        token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
        slot = tl.arange(0, SLOTS)[None, :]
        is_padding = tl.load(padding + token, token < tokens, 0) != 0
        tl.debug_barrier()  # another thread may have written these ids
        tl.store(ids + token * TOP_K + slot, -1, is_padding & (slot < TOP_K))
    if PDL:
        # The down kernel reads the routes before it waits. So it may start only when every thread's
        # stores can be seen from all multiprocessors.
        tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        gdc_launch_dependents()


@triton.jit(do_not_specialize=["tokens"])
def direct_up_routing(
    a, b, c, b_scale, b_zero, b_factor, b_bias, gating, padding, weights, ids, expert_map, tokens,
    stride_gating, stride_a, stride_be, stride_bn, stride_bk,
    CHOICES: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, SLOTS: tl.constexpr,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr, FACTORS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, SIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """As `direct_up` after `route_tokens` with softmax, on logits [tokens, CHOICES].

    The tokens that `padding` marks get the id -1.
    """
    program = tl.program_id(0) - tl.cdiv(tokens, BLOCK_T)
    if program < 0:
        _publish_routes(
            gating, stride_gating, padding, weights, ids, tokens,
            CHOICES, TOP_K, RENORMALIZE, BLOCK_T, BLOCK_E, SLOTS, PDL,
        )  # fmt: skip
    else:
        routes = tokens * TOP_K
        route, column = program % routes, program // routes * WIDTH
        token, rank = route // TOP_K, route % TOP_K
        logits = gating + token.to(tl.int64) * stride_gating
        if PDL and column == 0:
            prefetch(logits + tl.arange(0, _LANES) * CHOICES // _LANES, rank == 0)
        await_inputs(PDL)
        is_real = True if padding is None else tl.load(padding + token) == 0
        expert = _local_expert(logits, rank, expert_map, CHOICES)
        if (expert >= 0) & (expert < E) & is_real:
            multiply_up(
                a, b, c, b_scale, b_zero, b_factor, b_bias, None, expert, route, column,
                stride_a, stride_be, stride_bn, stride_bk, N, K, TOP_K, ACTIVATION, GATED,
                INTERLEAVED, CODE, GROUP, WORDS, FACTORS, WIDTH, BLOCK_K, SIDE,
            )  # fmt: skip
