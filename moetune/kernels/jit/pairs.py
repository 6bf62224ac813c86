"""An accumulator as 16-bit values, two to a register. Left to the compiler, each takes its own."""

from moetune.kernels.triton_api import gl, gluon


@gluon.jit
def to_pairs(values, DTYPE: gl.constexpr):
    even, odd = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    KIND: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    code: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def from_pairs(pairs, DTYPE: gl.constexpr):
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), False, 1
    )
    return gl.join(even, odd).reshape(pairs.shape[0], 2 * pairs.shape[1]).to(DTYPE, bitcast=True)
