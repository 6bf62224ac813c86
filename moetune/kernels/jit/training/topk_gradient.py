"""The gradient of routing: from that of the chosen experts' weights to that of the logits."""

import triton
import triton.language as tl

from moetune.kernels.jit.common import await_inputs


@triton.jit
def route_gradient(
    grad, weights, ids, gating, stride, out,
    E: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token. It goes through the logarithms of the scores, so that nothing is divided."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot, expert = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E)
    first = token * TOP_K
    shares = tl.load(weights + first + slot, slot < TOP_K, 0.0)
    mean = tl.sum(shares * tl.load(grad + first + slot, slot < TOP_K, 0.0), 0)
    result = tl.zeros([BLOCK_E], tl.float32)
    for k in range(TOP_K):
        own = tl.load(grad + first + k)
        own = tl.load(weights + first + k) * (own - mean if RENORMALIZE else own)
        result = tl.where(expert == tl.load(ids + first + k), own, result)
    logits = tl.load(gating + token * stride + expert, expert < E, float("-inf")).to(tl.float32)
    if not SOFTMAX:
        result *= 1 / (1 + tl.exp(logits))
    elif not RENORMALIZE:  # renormalising cancels the softmax's own denominator
        scores = tl.exp(logits - tl.max(logits, 0))
        result -= scores * (mean / tl.sum(scores, 0))
    tl.store(out + token * E + expert, result.to(out.dtype.element_ty), expert < E)
