"""Widens 4-bit weights in registers. CODE is "int4", "mxfp4" or "nvfp4".

Only integer, fp16 and fp32 operations decode them, so every GPU and the interpreter can.
"""

import triton
import triton.language as tl

from moetune.weights import int4

SYMMETRIC_ZERO = tl.constexpr(int4.SYMMETRIC_ZERO)


@triton.jit
def _small_float(bits, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr):
    """A float of a few bits, as fp16: its fields move into place, and a product mends the bias."""
    SIZE: tl.constexpr = EXPONENT + MANTISSA
    bits = bits.to(tl.uint16)
    moved = (bits >> SIZE << 15) | (bits & ((1 << SIZE) - 1)) << (10 - MANTISSA)
    return moved.to(tl.float16, bitcast=True) * (1 << (16 - (1 << (EXPONENT - 1))))


@triton.jit
def scale_values(stored, CODE: tl.constexpr):
    if CODE == "mxfp4":  # an exponent alone
        values = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif CODE == "nvfp4":  # e4m3, given as bytes because older GPUs have no such type
        values = _small_float(stored, 4, 3).to(tl.float32)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def widen(
    packed, scales, zeros, row, first_k, K: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr
):
    """Bytes [rows, BLOCK_K / 2] as fp32 weights [rows, BLOCK_K]. Columns past K become zero.

    `row` [rows] numbers each row among those of all experts, as `scales` and `zeros` do.
    """
    ROWS: tl.constexpr = packed.shape[0]
    BLOCK_K: tl.constexpr = 2 * packed.shape[1]
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    group = first_k // GROUP + tl.arange(0, GROUPS)[None, :]
    place = row.to(tl.int64)[:, None] * (K // GROUP) + group
    inside = group < K // GROUP
    codes = tl.join(packed & 15, packed >> 4).reshape(ROWS, GROUPS, GROUP)
    if CODE != "int4":
        values = _small_float(codes, 2, 1).to(tl.float32)
    elif zeros is None:
        values = codes.to(tl.float32) - SYMMETRIC_ZERO
    else:
        values = codes.to(tl.float32) - tl.load(zeros + place, inside, 0).to(tl.float32)[:, :, None]
    scale = scale_values(tl.load(scales + place, inside, 0), CODE)
    return (values * scale[:, :, None]).reshape(ROWS, BLOCK_K)


@triton.jit
def word_products(words, x, zero, CODE: tl.constexpr):
    """The dot product of each int32's eight codes with eight floats: x has one more axis, of 8.

    Read as an fp32, a code that is only masked or moved is a tiny multiple of its value. Scaling x
    up instead saves converting each weight.
    """
    LIFT: tl.constexpr = 2.0**80
    nibble = tl.arange(0, 8)[None, None, None, :]
    words = words[:, :, :, None].to(tl.uint32)
    if CODE == "int4":
        shift = 4 * (nibble % 4)
        codes = words >> (16 * (nibble // 4)).to(tl.uint32) & 15 << shift
        lifted = x * (LIFT / (1 << shift).to(tl.float32))
        sums = tl.sum(codes.to(tl.float32, bitcast=True) * lifted, 3) * (2.0**149 / LIFT)
        return sums - (SYMMETRIC_ZERO if zero is None else zero.to(tl.float32)) * tl.sum(x, 3)
    else:
        # Two codes share a mask, since the integer units are the limit. The product makes two
        # copies of each: one puts the wanted code's magnitude in place, and the other its sign.
        shift = 4 * (nibble % 2)
        codes = words >> (8 * (nibble // 2 % 2)).to(tl.uint32) & 0x000F000F << shift
        moved = codes * (0x10400000 >> shift + 16 * (nibble // 4)) & 0x81C00000
        return tl.sum(moved.to(tl.float32, bitcast=True) * (x * LIFT), 3) * (2.0**126 / LIFT)
