"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# A tile table is int32 [1 + tiles, TILE_FIELDS]. Row 0 holds the number of tiles and a counter
# from which programs claim them; each further row a tile's expert, its first row and its end row.
TILE_FIELDS = tl.constexpr(4)
# Streamed weights leave the L2 cache within microseconds, so tiles that share some must start
# close together. Up to this many weights per expert, a whole row of tiles may lie between them.
SMALL_EXPERT = tl.constexpr(6 * 2**20)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Under dependent launch, wait for the kernel before and let the next one get ready."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_experts(ids, expert_map, map_size, route, mask, E: tl.constexpr):
    """Each route's local expert, or E for a route that no expert of this rank serves."""
    expert = tl.load(ids + route, mask=mask, other=-1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < map_size), other=-1)
    return tl.where((expert >= 0) & (expert < E), expert, E).to(tl.int32)


@triton.jit
def split_tile(tile, tiles_m, TILES_N: tl.constexpr, EXPERT_WEIGHTS: tl.constexpr):
    """A linear tile number as (row tile, column tile)."""
    GROUP_M: tl.constexpr = 1 if EXPERT_WEIGHTS <= SMALL_EXPERT else 8
    first = tile // (GROUP_M * TILES_N) * GROUP_M
    height = tl.maximum(tl.minimum(tiles_m - first, GROUP_M), 1)
    within = tile - first * TILES_N
    return first + within % height, within // height


@triton.jit
def load_tile(tiles, tile_m):
    entry = tiles + (1 + tile_m) * TILE_FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _sigmoid(x, PTX: tl.constexpr):
    if PTX:
        # Half the instructions of the portable form, and as exact but for denormals.
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [x * -1.4426950408889634], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, PTX: tl.constexpr = False):
    if ACTIVATION == "silu":
        x *= _sigmoid(x, PTX)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x *= _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x), PTX)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x
