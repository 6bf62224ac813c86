"""Widens 4-bit weights straight into the registers from which Hopper's matrix instruction reads.

Of each word's eight weights, that instruction wants two neighbours from each of four threads. So
all four read the whole word and keep one byte. That costs more reads of shared memory than
reordered weights would, but the weights stay as the checkpoint has them, and serve every kernel.

Tensors here are int32 [rows, WORDS, 4], and each element holds a pair of 16-bit values. In bf16 the
codes are only moved into place, which makes tiny numbers. No bf16 is large enough to mend that
while it applies the scale, so the weights are left too small by `shortfall`.
"""

from moetune.kernels.jit.packed import SYMMETRIC_ZERO, scale_values
from moetune.kernels.triton_api import gl, gluon

SECTION = gl.constexpr(128)  # weights of a row whose scales are loaded together
BLOCK = gl.constexpr(64)  # weights of a row in one fragment
WORDS = gl.constexpr(8)  # and its words
_SHARE = gl.constexpr(32)  # of a section's weights, those whose scales one thread of four loads


@gluon.constexpr_function
def shortfall(dtype):
    return 2.0**30 if dtype.is_bf16() else 1.0


@gluon.constexpr_function
def _pairs_layout(warps):
    by_register = [[0, 1, 0], [0, 2, 0], [0, 4, 0], [8, 0, 0]]
    by_lane = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    by_warp = [[16 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(by_register, by_lane, by_warp, [], [16 * warps, 8, 4])


@gluon.jit
def _indices():
    """Each element's row, word and thread."""
    layout: gl.constexpr = _pairs_layout(gl.num_warps())
    row = gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    word = gl.arange(0, WORDS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    thread = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    return row[:, None][:, :, None], word[None, :][:, :, None], thread[None, :][:, None, :]


@gluon.jit
def _load(pointers):
    """A byte is widened at once, which is free. After a turn of the loop it would not be."""
    stored = gl.load(pointers)
    return stored.to(gl.int32) if stored.dtype == gl.uint8 else stored


@gluon.jit
def load_groups(
    scaling, first_row, first_k, ROWS: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr,
    RAGGED_N: gl.constexpr, RAGGED_K: gl.constexpr,
):  # fmt: skip
    """A section's scales as they are stored, for both halves of each thread's share, and then any
    zero points. `scaling` points at those of a matrix [ROWS, K]; past its edges, the last repeat.
    """
    row, _, thread = _indices()
    row += first_row
    group = first_k // GROUP + _SHARE * thread // GROUP
    if RAGGED_N:
        row = gl.minimum(row, ROWS - 1)
    if RAGGED_K:
        group = gl.minimum(group, (K - _SHARE) // GROUP)
    place = row * (K // GROUP) + group
    early = _load(scaling[0] + place)
    late = _load(scaling[0] + place + 1) if GROUP < _SHARE else early
    if len(scaling) == 1:
        return early, late
    else:
        return early, late, _load(scaling[1] + place)


@gluon.jit
def _pair(even, odd, DTYPE: gl.constexpr):
    KIND: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    code: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def _times(pairs, FACTORS: gl.constexpr):
    """bf16 pairs times the one whose bits FACTORS spells."""
    code: gl.constexpr = "{ .reg .b32 by; mov.b32 by, " + FACTORS + "; mul.rn.bf16x2 $0, $1, by; }"
    return gl.inline_asm_elementwise(code, "=r,r", [pairs], gl.int32, True, 1)


@gluon.jit
def _scale_pair(stored, CODE: gl.constexpr, ZEROS: gl.constexpr, DTYPE: gl.constexpr):
    """The factors of `_decoding`."""
    scale = scale_values(stored, CODE)
    if DTYPE.is_fp16():
        return _pair(scale, scale, DTYPE)
    elif CODE == "mxfp4":  # as below, but the exponent needs only to be moved into place
        return _times(stored * 0x00800080, "0x6f806f80")
    else:
        # How much too small the even and the odd weight are, when they meet this factor.
        EVEN: gl.constexpr = 126 if CODE != "int4" else 6 if ZEROS else 133
        ODD: gl.constexpr = 129 if EVEN == 133 else EVEN
        return _pair(
            scale * (2.0**EVEN / shortfall(DTYPE)), scale * (2.0**ODD / shortfall(DTYPE)), DTYPE
        )


@gluon.jit
def as_pairs(groups, CODE: gl.constexpr, DTYPE: gl.constexpr):
    """What `load_groups` gave, as `widen` takes it."""
    ZEROS: gl.constexpr = len(groups) > 2
    early = _scale_pair(groups[0], CODE, ZEROS, DTYPE)
    late = _scale_pair(groups[1], CODE, ZEROS, DTYPE)
    if not ZEROS:
        return early, late
    elif DTYPE.is_fp16():
        zero = groups[2].to(gl.float32)
        return early, late, _pair(-1024 - zero, -64 - zero, DTYPE)
    else:
        zero = groups[2].to(gl.float32) * (-1 / 64)
        return early, late, _pair(zero, zero, DTYPE)


@gluon.jit
def _from_owner(pairs, PART: gl.constexpr, GROUP: gl.constexpr):
    """For each word, the value of the thread that loaded its group."""
    if GROUP >= SECTION:
        return pairs
    else:
        _, word, _ = _indices()
        owner = (PART * BLOCK + 8 * word) // GROUP * GROUP // _SHARE
        code: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;"  # among four threads
        return gl.inline_asm_elementwise(code, "=r,r,r", [pairs, owner], gl.int32, True, 1)


@gluon.jit
def _symmetric_offset(scale, DTYPE: gl.constexpr):
    """What `_decoding` adds where the zero point is 8."""
    gl.static_assert(SYMMETRIC_ZERO == 8)
    if DTYPE.is_fp16():
        return gl.full_like(scale, 0xD480E408 - 2**32)  # -1032 and -72
    else:
        return _times(scale, "0x80808008")  # minus what the code 8 would give


@gluon.constexpr_function
def _decoding(code, zeros, dtype):
    """PTX from a word $2, a selector of its bytes $3, scales $4 and offsets $5 to two weights."""
    if code != "int4":
        # The product copies each field to its place in a bf16, and no two copies collide.
        steps = (
            "and.b32 x, x, 0x2070000f; mul.lo.u32 x, x, 0x1044; and.b32 x, x, 0x81c081c0; "
            "mul.rn.bf16x2 x, x, $4;"
        )
    elif dtype.is_fp16():
        # With these exponents, the two codes are added to 1024 and to 64.
        steps = (
            "lop3.b32 x, x, 0x00f0000f, 0x54006400, 0xea; "
            "add.rn.f16x2 x, x, $5; mul.rn.f16x2 x, x, $4;"
        )
    elif zeros:
        # The lowest eight bits of a bf16 count in steps of 2^-133. The factors are 2^127 and 2^123.
        steps = (
            "and.b32 x, x, 0x00f0000f; mov.b32 factors, 0x7d007f00; "
            "fma.rn.bf16x2 x, x, factors, $5; mul.rn.bf16x2 x, x, $4;"
        )
    else:
        # Eight times a scale is exact, so one instruction can both subtract and scale.
        steps = "and.b32 x, x, 0x00f0000f; fma.rn.bf16x2 x, x, $4, $5;"
    return f"{{ .reg .b32 x, factors; prmt.b32 x, $2, 0, $3; {steps} mov.b32 {{$0, $1}}, x; }}"


@gluon.jit
def widen(
    packed, pairs, INDEX: gl.constexpr, CODE: gl.constexpr, GROUP: gl.constexpr,
    DTYPE: gl.constexpr,
):  # fmt: skip
    """A step's fragment INDEX, [rows, BLOCK], from the step's words and its section's pairs."""
    PART: gl.constexpr = INDEX % (SECTION // BLOCK)
    ZEROS: gl.constexpr = len(pairs) > 2
    gl.static_assert(CODE == "int4" or DTYPE.is_bf16())
    _, word, thread = _indices()
    packed = packed.slice(INDEX * WORDS, WORDS, dim=1)
    words = packed.load(gl.SliceLayout(2, _pairs_layout(gl.num_warps())))[:, :, None]
    scale = _from_owner(pairs[0], PART, GROUP)
    if GROUP < _SHARE:
        scale = gl.where(8 * word % _SHARE < GROUP, scale, _from_owner(pairs[1], PART, GROUP))
    offset = _from_owner(pairs[2], PART, GROUP) if ZEROS else _symmetric_offset(scale, DTYPE)
    # Three copies of the thread's byte, and then one of nothing but its highest bit.
    selector = thread * 0x1111 + 0x8000
    even, odd = gl.inline_asm_elementwise(
        _decoding(CODE, ZEROS, DTYPE), "=h,=h,r,r,r,r", [words, selector, scale, offset],
        (gl.int16, gl.int16), True, 1,
    )  # fmt: skip
    return gl.join(even, odd).reshape(packed.shape[0], BLOCK).to(DTYPE, bitcast=True)
