"""Routing: score the experts and pick each token's best."""

import triton
import triton.language as tl

from moetune.kernels.jit.common import await_inputs

# Below every key that `_key` gives, so an expert is never picked twice, even among NaNs.
TAKEN = tl.constexpr(-(2**31))


@triton.jit
def _key(x):
    """Integers in the order of the floats, with NaN as low as minus infinity."""
    x = tl.where(x == 0, 0.0, tl.where(x == x, x, float("-inf")))
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _best(key, label):
    """The lowest label among each row's largest keys."""
    largest = tl.max(key, 1, keep_dims=True)
    return tl.min(tl.where(key == largest, label, 2**30), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    choice, expert,
    E: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, TWO_BEST: tl.constexpr,
):  # fmt: skip
    group = expert // (E // GROUPS)
    key = tl.full(choice.shape, TAKEN, tl.int32)
    for index in range(GROUPS):
        members = tl.where(group == index, choice, float("-inf"))
        score = tl.max(members, 1, keep_dims=True)
        if TWO_BEST:
            rest = tl.where(expert == _best(_key(members), expert), float("-inf"), members)
            score += tl.max(rest, 1, keep_dims=True)
        key = tl.where(group == index, _key(score), key)
    for _ in range(TOP_GROUPS):
        key = tl.where(group == _best(key, group), TAKEN, key)
    return key == TAKEN


@triton.jit(do_not_specialize=["tokens"])
def route_tokens(
    gating, stride, bias, weights, ids, tokens,
    E: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :]
    logits = tl.load(gating + token * stride + expert, (token < tokens) & (expert < E), other=0.0)
    logits = tl.where(expert < E, logits.to(tl.float32), float("-inf"))
    if SOFTMAX:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = 1 / (1 + tl.exp(-logits))
    if bias is not None:
        choice = scores + tl.load(bias + expert, mask=expert < E, other=0.0).to(tl.float32)
    else:
        # Softmax keeps the order of the logits, which carry no rounding error.
        choice = logits if SOFTMAX else scores
    key = tl.where(expert < E, _key(choice), TAKEN)
    if TOP_GROUPS < GROUPS:
        two_best: tl.constexpr = bias is not None and E > GROUPS
        key = tl.where(_in_best_groups(choice, expert, E, GROUPS, TOP_GROUPS, two_best), key, TAKEN)

    slot = tl.arange(0, BLOCK_K)[None, :]
    picks = tl.zeros([BLOCK_T, BLOCK_K], tl.int32)
    for k in range(TOP_K):
        best = _best(key, expert)
        picks = tl.where(slot == k, best, picks)
        key = tl.where(expert == best, TAKEN, key)
    picked = tl.where(slot < TOP_K, tl.gather(scores, picks, 1), 0.0)
    if RENORMALIZE:
        total = tl.sum(picked, 1, keep_dims=True)
        picked /= tl.where(total == 0, 1.0, total)  # every score may have underflowed
    live = (token < tokens) & (slot < TOP_K)
    tl.store(weights + token * TOP_K + slot, picked, mask=live)
    tl.store(ids + token * TOP_K + slot, picks, mask=live)
