"""The order in which the merged kernel takes the tiles of both GEMMs.

A round is the up tiles of some row tiles, and then the down tiles of as many, `lag` row tiles
further back. Rounds are as long as the L2 cache can hold their activations. Shorter ones are
slower: a trickle of writes costs memory more time than the same bytes do in bursts.

A down tile needs its row tile's up tiles, which lie in one band. `lag` is a band at least, so they
have been claimed, and by programs that are running: no wait can last for ever.
"""

import triton
import triton.language as tl

from moetune.kernels.jit.tiles import MAX_BAND, USED


@triton.jit
def plan_rounds(tiles, held_rows, programs, UPS: tl.constexpr):
    """The number of row tiles, `lag`, the row tiles of a round, and the number of whole rounds.

    UPS, and DOWNS below, count a row tile's column tiles in each GEMM.
    """
    tiles_m = tl.load(tiles)
    # With a whole wave of up tiles in between, a down tile seldom has to wait.
    lag = tl.maximum(tl.cdiv(programs, UPS), MAX_BAND)
    mean_rows = tl.maximum(tl.load(tiles + USED) // tl.maximum(tiles_m, 1), 1)
    length = tl.maximum(held_rows // mean_rows - lag, MAX_BAND)
    return tiles_m, lag, length, tl.maximum(tiles_m - lag, 0) // length


@triton.jit
def tile_of_turn(turn, rounds, UPS: tl.constexpr, DOWNS: tl.constexpr):
    """Whether this turn is an up tile's, and that tile's number within its GEMM."""
    tiles_m, lag, length, count = rounds
    past = tl.minimum(tl.maximum(turn - lag * UPS, 0) // (length * (UPS + DOWNS)), count)
    # After the whole rounds, a last one takes all that is left.
    ups = tl.where(past < count, lag + (past + 1) * length, tiles_m) * UPS
    as_up = turn - past * length * DOWNS
    return as_up < ups, tl.where(as_up < ups, as_up, turn - ups)
