"""The portable GEMM that sums over each group's rows: c[group] = a[its rows].T @ b[its rows]."""

import triton
import triton.language as tl

from moetune.kernels.jit.common import await_inputs

_BAND = tl.constexpr(16)  # tiles along M that run together, and share operands in the L2 cache


@triton.jit
def corner(tile, M: tl.constexpr, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's group, and its first row and column in that group's result."""
    TILES_M: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    within = tile % (TILES_M * TILES_N)
    top = within // (_BAND * TILES_N) * _BAND
    band, within = tl.minimum(_BAND, TILES_M - top), within - top * TILES_N
    return tile // (TILES_M * TILES_N), (top + within % band) * BLOCK_M, within // band * BLOCK_N


@triton.jit
def grouped_outer(
    a, b, c, offsets, order, stride_a, stride_b, stride_cg, stride_cm, stride_cn,
    M: tl.constexpr, N: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`offsets` has each group's first row, then the end. With `order`, rows of `a` are tokens."""
    await_inputs(PDL)
    group, first_m, first_n = corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    start = tl.load(offsets + group).to(tl.int32)
    end = tl.load(offsets + group + 1).to(tl.int32)
    m, n = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(start, end, BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        source = row if order is None else tl.load(order + row, row < end, 0) // TOP_K
        # Both sides are masked: zero times another group's infinity would be NaN.
        live = (row < end)[:, None]
        left = a + source.to(tl.int64)[:, None] * stride_a + m[None, :]
        right = b + row.to(tl.int64)[:, None] * stride_b + n[None, :]
        left = tl.load(left, live if M % BLOCK_M == 0 else live & (m < M)[None, :], 0.0)
        right = tl.load(right, live if N % BLOCK_N == 0 else live & (n < N)[None, :], 0.0)
        acc = tl.dot(left.T, right, acc, input_precision="ieee")
    into = c + group.to(tl.int64) * stride_cg + m.to(tl.int64)[:, None] * stride_cm
    into += n.to(tl.int64)[None, :] * stride_cn
    tl.store(into, acc.to(c.dtype.element_ty), (m < M)[:, None] & (n < N)[None, :])
