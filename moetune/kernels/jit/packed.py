"""Widens 4-bit weights in registers. CODE is "int4", "mxfp4" or "nvfp4".

Only integer and fp16 operations decode them, so every GPU and the interpreter run the same code.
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
def _scale_values(stored, CODE: tl.constexpr):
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
    scale = _scale_values(tl.load(scales + place, inside, 0), CODE)
    return (values * scale[:, :, None]).reshape(ROWS, BLOCK_K)
