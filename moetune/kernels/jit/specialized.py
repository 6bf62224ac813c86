"""The Hopper grouped GEMM: lays out shared memory, and starts the producer and consumer warps.

These designs were measured on an H100, and did not pay:

- Two 16-bit consumers that do not wait for each other.
- Prefetching weights into the L2 cache: slower ahead of the ring, and no faster at the start.
- Tiles of 256 x 128.
- On ragged experts, claiming tiles in pairs (no gain) or in fixed turns (much slower).
- A `grouped_mm` that starts its first tile before its scheduler ends.
- Tiles that share weights taking K in different orders.
- Overlapping the stores of the up GEMM or of 160-row tiles (registers spill), or a scatter's adds.
"""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.consumers import consume
from moetune.kernels.jit.consumers_fp8 import consume_scaled
from moetune.kernels.jit.producer import produce
from moetune.kernels.jit.ring import COPIERS, ROW_BYTES, SHARE, UNIT
from moetune.kernels.jit.tiles import USED, zero_unused
from moetune.kernels.triton_api import fence_async_shared, gl, gluon, mbarrier


@gluon.jit(do_not_specialize=["span", "rows"])
def specialized_gemm(
    a, b, c, a_scale, b_scale, c_scale, b_factor, b_bias, destinations, span,
    tiles, order, rows, stride_a, expert_rows,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, EVICTION: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
    K_MAJOR: gl.constexpr, SWAP: gl.constexpr, OVERLAP: gl.constexpr,
    FACTORS: gl.constexpr, ZEROES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As `grouped_gemm`. b describes the stored rows of all experts, `expert_rows` apart.

    With `b_scale` it is block FP8, which takes no `b_factor` or `b_bias`.
    """
    WIDTH: gl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    TILES_N: gl.constexpr = (N + WIDTH - 1) // WIDTH
    BLOCK_K: gl.constexpr = 8 * ROW_BYTES // b.dtype.primitive_bitwidth
    HEAD: gl.constexpr = BLOCK_M - UNIT if BLOCK_M & (BLOCK_M - 1) else BLOCK_M
    SCALED: gl.constexpr = b_scale is not None
    HAS_TERMS: gl.constexpr = b_factor is not None or b_bias is not None
    GATHERED: gl.constexpr = TOP_K > 0
    OUTPUT: gl.constexpr = (N, ACTIVATION, GATED, EVICTION)
    STORED: gl.constexpr = [BLOCK_N, BLOCK_K] if K_MAJOR else [BLOCK_K, BLOCK_N]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    weights = gl.allocate_shared_memory(b.dtype, [STAGES, STORED[0], STORED[1]], b.layout)
    head = gl.allocate_shared_memory(b.dtype, [STAGES, HEAD, BLOCK_K], b.layout)
    if BLOCK_M > HEAD:
        tail = gl.allocate_shared_memory(b.dtype, [STAGES, UNIT, BLOCK_K], b.layout)
    else:
        tail = head
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    notes = gl.allocate_shared_memory(gl.int32, [3 * STAGES, 1], plain)
    for stage in gl.static_range(STAGES):
        # One arrival for the tensor copies, and one for each thread that copies rows or scales.
        mbarrier.init(full.index(stage), count=1 + COPIERS if GATHERED or SCALED else 1)
        mbarrier.init(empty.index(stage), count=2 if SCALED else 1)
    gl.static_assert(not (SCALED and HAS_TERMS))
    fence_async_shared()
    await_inputs(PDL)
    tiles_m = gl.load(tiles)
    if ZEROES:
        lane = gl.arange(0, 1024, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        zero_unused(c, gl.load(tiles + USED), rows, lane, N)
    if gl.program_id(0) < tiles_m * TILES_N:
        ring = (head, tail, weights, full, empty)
        operands = (a, stride_a, b, expert_rows)
        if SCALED:
            row_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], plain)
            weight_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], plain)
            scaling = (a_scale, b_scale, row_scales, weight_scales)
            gl.warp_specialize(
                [
                    (consume_scaled, (c, c_scale, destinations, ring, notes, scaling,
                                      gl.constexpr(0), K, GATHERED, OUTPUT)),
                    (consume_scaled, (c, c_scale, destinations, ring, notes, scaling,
                                      SHARE, K, GATHERED, OUTPUT)),
                    (produce, (operands, order, tiles, tiles_m, span, ring, notes, scaling,
                               N, K, TOP_K, GATED, BLOCK_M, TILES_N, K_MAJOR, HAS_TERMS)),
                ],
                [4, 4],
                [224, 56],
            )  # fmt: skip
        else:
            gl.warp_specialize(
                [
                    (consume, (c, destinations, a_scale, order if HAS_TERMS else None,
                               b_factor, b_bias, ring, notes, K, TOP_K, FACTORS, OUTPUT,
                               BLOCK_M, SWAP, K_MAJOR, OVERLAP)),
                    (produce, (operands, order, tiles, tiles_m, span, ring, notes, (),
                               N, K, TOP_K, GATED, BLOCK_M, TILES_N, K_MAJOR, HAS_TERMS)),
                ],
                [4 if GATHERED else 1],
                [64 if GATHERED else 40],
            )  # fmt: skip
