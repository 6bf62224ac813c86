"""How a run of 8 bf16 results is packed: into two words and a tail, which is int32 or int16.

A run shares its largest exponent. Scaled so that this exponent's field is 7, a bf16 leaves bits 10
to 14 free. So each value keeps its sign and 3 bits of exponent, and one within a factor of 64 of
the largest keeps its precision. A run with an infinity or a NaN is not finite.

With an int32 tail, a value has 12 bits and keeps its whole mantissa. A smaller one is off by at
most 2^-14 of the largest. The first three pairs are stored as they were scaled, and their free bits
hold the fourth pair and the exponent.

An int16 tail is for block FP8, whose results are far less exact than bf16. A value has 10 bits, and
its mantissa is rounded to 5, two more than the activations had. A word holds two pairs' magnitudes
as bytes: their first values', and then their second values'. The tail holds the exponent, and above
it the four pairs' signs in that order.
"""

import triton
import triton.language as tl

_OWN_BITS = tl.constexpr(0x83FF83FF - 2**32)
_SIGN_BITS = tl.constexpr(0x80008000 - 2**32)

_LARGEST = """
    max.NaN.xorsign.abs.bf16x2 top, $3, $4;
    max.NaN.xorsign.abs.bf16x2 t, $5, $6;
    max.NaN.xorsign.abs.bf16x2 top, top, t;
    prmt.b32 t, top, top, 0x1032;
    max.NaN.xorsign.abs.bf16x2 top, top, t;
    mov.b32 t, 0x03800380;
    max.NaN.xorsign.abs.bf16x2 top, top, t;"""
# It takes two products, since no bf16 is small enough.
_SCALING = """
    lop3.b32 factor, top, 0x7f807f80, 0, 0x0c;
    mov.b32 tiny, 0x03000300;
    mul.rn.bf16x2 y0, $3, factor; mul.rn.bf16x2 y0, y0, tiny;
    mul.rn.bf16x2 y1, $4, factor; mul.rn.bf16x2 y1, y1, tiny;
    mul.rn.bf16x2 y2, $5, factor; mul.rn.bf16x2 y2, y2, tiny;
    mul.rn.bf16x2 y3, $6, factor; mul.rn.bf16x2 y3, y3, tiny;"""
# `lop3` with 0xd8 takes the second operand's bits where the third has ones, and else the first's.
_INTO_12_BITS = """
    shl.b32 t, y3, 10; lop3.b32 y0, y0, t, 0x7c007c00, 0xd8;
    shl.b32 t, y3, 5; lop3.b32 y1, y1, t, 0x7c007c00, 0xd8;
    shr.b32 t, y3, 5; lop3.b32 y2, y2, t, 0x04000400, 0xd8;
    shl.b32 t, top, 4; lop3.b32 t, top, t, 0x0000ffff, 0xd8;
    lop3.b32 $2, y2, t, 0x78007800, 0xd8;
    mov.b32 $0, y0; mov.b32 $1, y1;"""
# Times 1 + 2^-6, so that rounding cannot carry the largest value past its exponent.
_HEADROOM = " mov.b32 t, 0x3f823f82; mul.rn.bf16x2 top, top, t;"
# The product with 0x41041 gathers the signs in its highest byte. Those with 64 round each magnitude
# into a byte. A pair's ties go opposite ways, so that the results have no bias.
_INTO_10_BITS = """
    prmt.b32 t, y0, y2, 0x7351; shr.b32 t, t, 1; prmt.b32 factor, y1, y3, 0x7351;
    lop3.b32 t, t, factor, 0x80808080, 0xd8; and.b32 t, t, 0xc0c0c0c0; mul.lo.u32 t, t, 0x41041;
    shl.b32 top, top, 1; prmt.b32 $2, top, t, 0x71;
    mad.lo.u32 y0, y0, 64, 0x00800040; mad.lo.u32 y1, y1, 64, 0x00800040;
    mad.lo.u32 y2, y2, 64, 0x00800040; mad.lo.u32 y3, y3, 64, 0x00800040;
    prmt.b32 $0, y0, y1, 0x7351; prmt.b32 $1, y2, y3, 0x7351;"""


@triton.constexpr_function
def encoding(tail):
    """PTX from four pairs, $3 to $6, to the two words and a tail of this type."""
    if tail.primitive_bitwidth == 32:
        steps = _LARGEST + _SCALING + _INTO_12_BITS
    else:
        steps = _LARGEST + _HEADROOM + _SCALING + _INTO_10_BITS
    return "{\n    .reg .b32 top, factor, tiny, t, y0, y1, y2, y3;" + steps + "\n}"


@triton.jit
def _from_12_bits(first, second, tail):
    fourth = first >> 10 & 0x001F001F | second >> 5 & 0x03E003E0 | (tail & 0x04000400) << 5
    exponent = tail & 0x78000000 | (tail & 0x7800) << 12
    pairs = tl.join(
        tl.join(first & _OWN_BITS, tail & _OWN_BITS), tl.join(second & _OWN_BITS, fourth)
    )
    return pairs, exponent


@triton.jit
def _signed_pair(word, signs, PAIR: tl.constexpr):
    magnitudes = word >> 6 if PAIR % 2 else word << 2
    return magnitudes & 0x03FC03FC | signs << 15 - PAIR & _SIGN_BITS


@triton.jit
def _from_10_bits(first, second, tail):
    signs = (tail >> 8 & 0xFF) * 0x1001
    even = tl.join(_signed_pair(first, signs, 0), _signed_pair(second, signs, 2))
    odd = tl.join(_signed_pair(first, signs, 1), _signed_pair(second, signs, 3))
    return tl.join(even, odd), (tail & 0xFF) << 23


@triton.jit
def decode(words, tail):
    """The values of some runs, [runs, 2, 2, 2], from their two words as one int64."""
    first, second = words.to(tl.int32), (words >> 32).to(tl.int32)
    if tail.dtype == tl.int32:
        pairs, exponent = _from_12_bits(first, second, tail)
    else:
        pairs, exponent = _from_10_bits(first, second, tail.to(tl.int32))
    tiny = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
    return tiny * 2.0**120 * exponent.to(tl.float32, bitcast=True)[:, None, None, None]
