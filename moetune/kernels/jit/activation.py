"""The activation between the layer's two GEMMs. Every kernel's epilogue calls `activate`."""

import triton
import triton.language as tl

# A value of PTX below, for results that are rounded to FP8. A sigmoid may then be off by 2^-12.
ROUGH = tl.constexpr(2)


@triton.jit
def _sigmoid(x, PTX: tl.constexpr):
    if PTX == ROUGH:
        # One special function in place of two, which are what an epilogue waits for.
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1; fma.rn.f32 $0, $0, 0.5, 0.5;",
            "=f,f", [0.5 * x], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    elif PTX:
        # Half the instructions of the portable form, and as exact but for denormals.
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [x * -1.4426950408889634], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit
def _nonlinearity(x, ACTIVATION: tl.constexpr, PTX: tl.constexpr):
    if ACTIVATION == "silu":
        x *= _sigmoid(x, PTX)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x *= _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x), PTX)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.constexpr_function
def _function_of(activation):
    return activation.partition(":")[0]


@triton.constexpr_function
def _limit_of(activation):
    return float(activation.partition(":")[2] or 0)


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr, PTX: tl.constexpr = False):
    """activation(gate) * up, in fp32. `up` is None in a layer that is not gated.

    ACTIVATION is a function's name, such as "silu". After a colon it may have a limit, to which
    both inputs are clamped first: "silu:10.0". "swiglu_step" clamps the gate after SiLU instead.
    PTX allows instructions that only NVIDIA GPUs have.
    """
    FUNCTION: tl.constexpr = _function_of(ACTIVATION)
    LIMIT: tl.constexpr = _limit_of(ACTIVATION)
    if FUNCTION == "swiglu_step":
        gate = _nonlinearity(gate, "silu", PTX)
    if LIMIT > 0:
        # Unlike a minimum, these comparisons let a NaN through.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if FUNCTION == "swiglu_oai":
        result = gate * _sigmoid(1.702 * gate, PTX)
        up += 1
    elif FUNCTION == "swiglu_step":
        result = gate
    else:
        result = _nonlinearity(gate, FUNCTION, PTX)
    if up is not None:
        result *= up
    return result
