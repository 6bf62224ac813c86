"""The producer of the Hopper GEMM. It loads the next tile while the last one is stored.

Programs claim tiles from a counter: with tiles of unequal cost, a fixed assignment lets them drift
apart, and tiles of one expert then read its weights from memory separately.
"""

from moetune.kernels.jit.pace import end_pace
from moetune.kernels.jit.tile_loads import end_loads, load_tile
from moetune.kernels.jit.tiles import CLAIMED, FIXED, locate
from moetune.kernels.triton_api import gl, gluon


@gluon.jit
def produce(
    operands, order, tiles, tiles_m, span, ring, notes, scaling, pending,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr, GATED: gl.constexpr,
    BLOCK_M: gl.constexpr, TILES_N: gl.constexpr, K_MAJOR: gl.constexpr, HAS_TERMS: gl.constexpr,
    PACED: gl.constexpr,
):  # fmt: skip
    stage = 0
    phase = 1
    # Beside the up GEMM, many programs start late, so none can have a tile set aside for it.
    FOLLOWS: gl.constexpr = pending is not None and TOP_K == 0
    number = gl.atomic_add(tiles + CLAIMED, 1, sem="relaxed") if FOLLOWS else gl.program_id(0)
    fixed = (gl.load(tiles + FIXED) & 1 if PACED else gl.load(tiles + FIXED)) != 0
    pace = ()
    if PACED:
        pace = (tiles, gl.to_tensor(0), gl.minimum(gl.num_programs(0), tiles_m * TILES_N))
    while number < tiles_m * TILES_N:
        tile = locate(tiles, number, tiles_m, span, TILES_N)
        stage, phase, pace = load_tile(
            operands, order, tile, tile[3], ring, notes, scaling, pending if FOLLOWS else None,
            pace, stage, phase, N, K, TOP_K, GATED, BLOCK_M, K_MAJOR, HAS_TERMS, TOP_K > 0,
        )  # fmt: skip
        # The next tile is claimed only now, so that tiles start in the order of their numbers.
        if FOLLOWS:
            number = gl.atomic_add(tiles + CLAIMED, 1, sem="relaxed")
        else:
            if not fixed:
                number = gl.atomic_add(tiles + CLAIMED, 1, sem="relaxed")
            number += gl.num_programs(0)
    if PACED:
        end_pace(tiles)
    end_loads(ring, notes, stage, phase, TOP_K > 0 or len(scaling) > 0)
