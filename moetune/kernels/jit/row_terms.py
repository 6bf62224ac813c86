"""What a row of weights applies to its finished sum: a factor, and then a bias."""

import triton
import triton.language as tl


@triton.jit
def with_row_terms(
    sums, factor, bias, expert, row, add_bias, ROWS: tl.constexpr, FACTORS: tl.constexpr
):
    """`expert` and `row` broadcast against `sums`. Rows past the expert's ROWS wrap around.

    An expert has FACTORS factors, each for an equal run of rows: one, one for each of its gate and
    up halves, or one for every row.
    """
    row %= ROWS
    if factor is not None:
        sums *= tl.load(factor + expert.to(tl.int64) * FACTORS + row // (ROWS // FACTORS))
    if bias is not None:
        sums += tl.where(add_bias, tl.load(bias + expert.to(tl.int64) * ROWS + row), 0.0)
    return sums
