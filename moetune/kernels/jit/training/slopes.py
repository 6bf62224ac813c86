"""The derivatives of jit/activation.py."""

import triton
import triton.language as tl

from moetune.kernels.jit.activation import _function_of, _limit_of, _sigmoid


@triton.jit
def _with_slope(x, FUNCTION: tl.constexpr, PTX: tl.constexpr):
    """The function's value at x, and its derivative."""
    if FUNCTION == "gelu":
        share = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
        return x * share, share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x)
        return x * x, 2 * x
    else:
        # The rest are x times the sigmoid of some `inner`.
        if FUNCTION == "gelu_tanh":
            inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
            inner_slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
        elif FUNCTION == "swiglu_oai":
            inner, inner_slope = 1.702 * x, 1.702
        else:
            tl.static_assert(FUNCTION == "silu" or FUNCTION == "swiglu_step")
            inner, inner_slope = x, 1.0
        share = _sigmoid(inner, PTX)
        value = x * share
        return value, share + value * (1 - share) * inner_slope


@triton.jit
def backpropagate(grad, gate, up, ACTIVATION: tl.constexpr, PTX: tl.constexpr = False):
    """What `activate` gives, and the gradients of its two inputs if its own is `grad`.

    A clamped input gets none. With no `up`, the last result has no meaning.
    """
    FUNCTION: tl.constexpr = _function_of(ACTIVATION)
    LIMIT: tl.constexpr = _limit_of(ACTIVATION)
    if LIMIT > 0 and FUNCTION != "swiglu_step":
        value, slope = _with_slope(tl.where(gate > LIMIT, LIMIT, gate), FUNCTION, PTX)
        slope = tl.where(gate > LIMIT, 0.0, slope)
    else:
        value, slope = _with_slope(gate, FUNCTION, PTX)
    if FUNCTION == "swiglu_step":
        slope = tl.where(value > LIMIT, 0.0, slope)
        value = tl.where(value > LIMIT, LIMIT, value)
    gate_grad, up_grad = grad * slope, grad * value
    if up is not None:
        if LIMIT > 0:
            up_grad = tl.where(tl.abs(up) > LIMIT, 0.0, up_grad)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        if FUNCTION == "swiglu_oai":
            up += 1
        value, gate_grad = value * up, gate_grad * up
    return value, gate_grad, up_grad
