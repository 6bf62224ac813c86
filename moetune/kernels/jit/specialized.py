"""The Hopper grouped GEMM: lays out shared memory, and starts the producer and consumer warps.

These designs were measured on an H100, and did not pay:

- Two 16-bit consumers that do not wait for each other.
- Prefetching weights into the L2 cache: slower ahead of the ring, and no faster at the start.
- Tiles of 256 x 128.
- On ragged experts, claiming tiles in pairs (no gain) or in fixed turns (much slower).
- A `grouped_mm` that starts its first tile before its scheduler ends.
- Tiles that share weights taking K in different orders.
- Overlapping the stores of the up GEMM or of 160-row tiles (registers spill), or a scatter's adds.
- Prefetching four steps' weights at a time, and pacing narrow or block FP8 tiles.
- Clusters that multicast their weights. clustered.py has them, and has at best tied.
- Loading weights as evict-first, or storing activations so, or in slabs that a tile fills whole.

Nor did these in block FP8 at T=4096, where the L2 cache runs at over 80% of its peak rate:

- Swapping a tall tile that has 32 rows or fewer, or starting it after its expert's others.
- Tiles of 144 rows, of which 16 are swapped (3% slower), and of 160 rows (5% slower).
- Rescaling the sums in place, so that one half is scaled while the other is multiplied.
- Holding a whole tile's result during the next (3 to 10% slower), and overlapping the up GEMM's.
- Rows from registers, and loading four steps' scales at once.
- Quantising the tokens in a kernel of their own that runs beside the sort.

Nor did these, on an H200:

- Giving a chained down GEMM a quarter or more of the multiprocessors from the start.
- A down GEMM and a combine for each range of 256 or 512 columns, so that its results stay in the L2
  cache (7 to 34% slower).
"""

from moetune.kernels.jit.common import await_inputs
from moetune.kernels.jit.consumers import consume
from moetune.kernels.jit.consumers_fp8 import consume_scaled
from moetune.kernels.jit.producer import produce
from moetune.kernels.jit.progress import early_progress, end_last, start_early
from moetune.kernels.jit.ring import COPIERS, PLAIN, new_ring
from moetune.kernels.jit.tiles import USED, zero_unused
from moetune.kernels.triton_api import gl, gluon


@gluon.jit(do_not_specialize=["span", "rows"])
def specialized_gemm(
    a, b, c, a_scale, b_scale, c_scale, b_factor, b_bias, destinations, span,
    tiles, order, rows, stride_a, expert_rows, pending, b_values, stride_b,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, EVICTION: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
    K_MAJOR: gl.constexpr, SWAP: gl.constexpr, OVERLAP: gl.constexpr,
    FACTORS: gl.constexpr, ZEROES: gl.constexpr, PACED: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As `grouped_gemm`. b describes the stored rows of all experts, `expert_rows` apart.

    With `b_scale` it is block FP8, which takes no `b_factor` or `b_bias`, and whose tiles are
    swapped if they are under 128 rows. With `b_values`, the tensor that b describes, it prefetches.
    """
    WIDTH: gl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    TILES_N: gl.constexpr = (N + WIDTH - 1) // WIDTH
    SCALED: gl.constexpr = b_scale is not None
    HAS_TERMS: gl.constexpr = b_factor is not None or b_bias is not None
    GATHERED: gl.constexpr = TOP_K > 0
    OUTPUT: gl.constexpr = (N, ACTIVATION, GATED, EVICTION)
    gl.static_assert(not (SCALED and HAS_TERMS))
    # Several warps take far longer than one to start a step's tensor copies.
    PRODUCERS: gl.constexpr = COPIERS // 32 if GATHERED else 1
    # One arrival for the tensor copies, and one for each thread that copies rows or scales.
    FILLERS: gl.constexpr = 1 + 32 * PRODUCERS if GATHERED or SCALED else 1
    ring, notes = new_ring(b, BLOCK_M, BLOCK_N, STAGES, K_MAJOR, FILLERS, 2 if SCALED else 1)
    FOLLOWS: gl.constexpr = pending is not None and not GATHERED
    if FOLLOWS:
        start_early()
    else:
        await_inputs(PDL)
    tiles_m = gl.load(tiles)
    if ZEROES:
        lane = gl.arange(0, 1024, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        zero_unused(c, gl.load(tiles + USED), rows, lane, N)
    if gl.program_id(0) < tiles_m * TILES_N:
        operands = (a, stride_a, b, expert_rows)
        if b_values is not None:
            operands = (a, stride_a, b, expert_rows, b_values, stride_b)
        if SCALED:
            row_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], PLAIN)
            weight_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 32 * PRODUCERS], PLAIN)
            scaling = (a_scale, b_scale, row_scales, weight_scales)
            progress = () if pending is None else early_progress(pending, rows)
            reports = progress if GATHERED else ()
            gl.warp_specialize(
                [
                    (consume_scaled, (c, c_scale, destinations, reports, ring, notes, scaling,
                                      gl.constexpr(False), K, OUTPUT, OVERLAP)),
                    (consume_scaled, (c, c_scale, destinations, reports, ring, notes, scaling,
                                      gl.constexpr(True), K, OUTPUT, OVERLAP)),
                    (produce, (operands, order, tiles, tiles_m, span, ring, notes, scaling,
                               progress if FOLLOWS else None, N, K, TOP_K, GATED,
                               BLOCK_M, TILES_N, K_MAJOR, HAS_TERMS, PACED)),
                ],
                [4, PRODUCERS],
                [232, 40] if OVERLAP else [224, 56],
            )  # fmt: skip
        else:
            gl.warp_specialize(
                [
                    (consume, (c, destinations, pending, a_scale, order if HAS_TERMS else None,
                               b_factor, b_bias, ring, notes, K, TOP_K, FACTORS, OUTPUT,
                               BLOCK_M, SWAP, K_MAJOR, OVERLAP)),
                    (produce, (operands, order, tiles, tiles_m, span, ring, notes, (), pending,
                               N, K, TOP_K, GATED, BLOCK_M, TILES_N, K_MAJOR, HAS_TERMS, PACED)),
                ],
                [PRODUCERS],
                [64 if GATHERED else 40],
            )  # fmt: skip
    if FOLLOWS:
        end_last()
