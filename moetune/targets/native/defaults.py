"""The default rule: a config for a GEMM, or for a layer, that nobody has tuned."""

from dataclasses import replace

from moetune.spec import Device, Shape
from moetune.spec.sizes import cdiv, power_of_two
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import (
    INLINE_ROUTES,
    SPECIALIZED_FP8,
    SPLITS,
    WIDENING_ROWS,
    can_overlap,
    shortest_step,
    why_illegal_gemm,
    widening_run,
)
from moetune.targets.native.merging import merged, tiles_to_merge, wants_merge
from moetune.targets.native.space import (
    for_narrow_blocks,
    specialized_config,
    swapped_fp8_config,
    widening_config,
    widening_down_config,
)
from moetune.targets.native.traffic import (
    is_ragged,
    tall_group,
    wants_pace,
    with_switches,
)
from moetune.weights import BF16, BLOCK64_FP8, BLOCK_FP8, FP32, WeightFormat
from moetune.weights.dense import SIXTEEN_BIT

_SHORT_K = 1024  # up to here, a tile's start and end are much of its time
_NARROW_FFN = 256
ONE_WARP = GemmConfig(1, 4, 1024, 1, 1)


def gemm_problems(shape: Shape, tokens: int) -> dict[str, tuple[int, int, int, int, WeightFormat]]:
    """Each GEMM as groups, rows, n, k and the weights' format."""
    experts, rows, weights = shape.experts, shape.local_routes(tokens), shape.weights
    return {
        "up": (experts, rows, shape.up_width, shape.hidden, weights),
        "down": (experts, rows, shape.hidden, shape.ffn, weights),
    }


def _decode_gemm(
    device: Device, block_m: int, tiles: int, k: int, weights: WeightFormat
) -> GemmConfig:
    """For few rows. `tiles` counts those of 128 weight rows."""
    share = tiles / device.sm_count
    # Split until the tiles fill the GPU, but into parts long enough to repay a second kernel.
    split = max(n for n in SPLITS if n == 1 or (2 * n * share <= 1 and k >= 1024 * n))
    if split > 1 and k >= 4096 and weights in SIXTEEN_BIT:
        return GemmConfig(block_m, 64, 128, 4, 4, tma=1, swap=1, splits=split)
    if share <= 0.25 and block_m == 16 and weights in SIXTEEN_BIT:
        # Narrow tiles, since wide ones would leave most multiprocessors idle.
        return GemmConfig(16, 32, 256, 6, 4, swap=1)
    if share <= 0.5 and weights.scaled:
        # FP8 steps are half the bytes, so they need a wide tile and a deep ring.
        return GemmConfig(block_m, 128, 128, 6, 4, tma=1, swap=1)
    if share <= 0.5:
        return GemmConfig(block_m, 64, 128, 5, 4, tma=1, swap=1)
    # In a short kernel, two programs to a multiprocessor hide each other's start and end.
    stages = 3 if share < 8 or k <= 512 else 5
    return GemmConfig(block_m, 128, 128, stages, 4, tma=1, swap=1)


def _arithmetic_share(device: Device, rows_per_group: float) -> float:
    """The time of the FLOPs over that of reading the 16-bit weights; as on an H100 if unknown."""
    if device.tflops and device.bandwidth_gbs:
        return rows_per_group * device.bandwidth_gbs / device.tflops / 1e3
    return rows_per_group / 300


def _widening_gemm(groups: int, rows: int, k: int) -> GemmConfig:
    """Each tile of an expert widens all its weights again, so most experts get a single one."""
    tall = tall_group(groups, rows, deviations=1.5)  # spare height leaves room for fewer programs
    block_m = next((height for height in WIDENING_ROWS if height >= tall), WIDENING_ROWS[-1])
    persistent = int(widening_run(k) > (1 if block_m >= 128 else 2) and rows > INLINE_ROUTES)
    if block_m <= 16:
        return widening_config(block_m, 256, 2, persistent)
    return widening_config(block_m, 128, 3 if block_m <= 96 else 2, persistent)


def _tma_gemm(
    device: Device, groups: int, rows: int, n: int, k: int, weights: WeightFormat
) -> GemmConfig:
    tall = tall_group(groups, rows)
    if tall <= 32:
        tiles = min(groups, rows) * cdiv(n, 128)
        return _decode_gemm(device, 16 if tall <= 16 else 32, tiles, k, weights)
    if weights is BLOCK_FP8 and device.capability == 90:
        return SPECIALIZED_FP8
    if weights.scaled and not (weights.scales_rows and device.capability == 90):
        short = k <= _SHORT_K
        return GemmConfig(64, 128, 128, 3 if short else 4, 4, tma=1, persistent=int(short))
    if device.capability == 90:
        # A tile shrinks to its rows, so spare height costs little. With very many tiles to an
        # expert it saves none either.
        block_m = 96 if tall <= 96 else 128 if tall <= 128 or tall > 640 else 160
        # While memory is the limit, or a tile is short, a deep ring matters more than its width.
        deep = k <= 256 or _arithmetic_share(device, rows / groups) < 0.45
        block_n = 128 if deep else 256
        swap = int(deep or block_m == 96)
        if gemm := specialized_config(device, block_m, block_n, swap, weights=weights):
            return replace(gemm, overlap=int(can_overlap(gemm, weights) and not weights.scaled))
    if tall <= 64:
        return GemmConfig(64, 128, 128, 4, 4, tma=1, swap=1)
    return GemmConfig(128, 128, 64, 3, 8, tma=1)


def default_gemm(
    device: Device, groups: int, rows: int, n: int, k: int, weights: WeightFormat = BF16
) -> GemmConfig:
    """A config for `rows` rows in all, times one [n, k] matrix for each group."""
    if weights is BLOCK64_FP8:
        gemm = for_narrow_blocks(default_gemm(device, groups, rows, n, k, BLOCK_FP8))
        if gemm.block_m == 64 and gemm.tma and k <= _SHORT_K:
            gemm = replace(gemm, persistent=1)
    elif weights.code and device.capability == 90:
        gemm = _widening_gemm(groups, rows, k)
    elif device.capability >= 90 and weights is not FP32 and not weights.code:
        gemm = _tma_gemm(device, groups, rows, n, k, weights)
    else:
        block_m = min(max(power_of_two(3 * rows // (2 * groups)), 16), 128)
        block_k = max(shortest_step(weights), 64)
        stages = 3 if device.capability else 2
        gemm = GemmConfig(block_m, 128, block_k, stages, 8 if block_m == 128 else 4)
        if weights.code:
            gemm = replace(gemm, swap=1, tma=int(device.capability >= 90))
    while why_illegal_gemm(gemm, device, weights):
        if gemm.stages > 2:
            gemm = replace(gemm, stages=gemm.stages - 1)
        elif weights.code and gemm.block_m > 16:
            gemm = replace(gemm, block_m=gemm.block_m // 2)
        else:
            gemm = GemmConfig(16, 32, max(shortest_step(weights), 32), 2, 2)
            break
    return gemm


def wants_one_warp(shape: Shape, tokens: int) -> bool:
    """With its routing and biases, gpt-oss's up kernel is faster so. Trials have neither."""
    return tokens == 1 and shape.weights.code == "mxfp4" and not _has_long_steps(shape)


def _has_long_steps(shape: Shape) -> bool:
    """Whether steps of 2,048 waste little of a token."""
    return shape.hidden % 2048 == 0 or shape.hidden > 4096


def _direct_gemms(device: Device, shape: Shape, tokens: int) -> tuple[GemmConfig, GemmConfig]:
    """Small steps, so that many programs share a multiprocessor and the last ones end together."""
    block_k = 256 if shape.ffn < 1024 else 512
    block_n = 8 if shape.top_k <= 2 else 32 if shape.ffn * shape.weights.itemsize <= 256 else 16
    up = GemmConfig(1, 4, 1024, 1, 2)
    if shape.weights.code:  # the same steps would be a quarter of the bytes
        up = ONE_WARP if wants_one_warp(shape, tokens) else GemmConfig(1, 8, 1024, 1, 2)
        if _has_long_steps(shape):
            up = GemmConfig(1, 8, 2048, 1, 4)
        block_n = 32 if block_k == 512 else block_n
        # On int4 rows of any length but the shortest, the tensor cores gain nothing.
        if device.capability == 90 and (shape.weights.code != "int4" or shape.ffn <= _NARROW_FFN):
            step = min(max(power_of_two(shape.ffn), 256), 1024)
            return up, widening_down_config(step, 8)
    return up, GemmConfig(1, block_n, block_k, 1, 4)


def _direct_tokens(shape: Shape) -> int:
    """Up to here the direct kernels win.

    With 4 bits their arithmetic limits them, but narrow experts have too few tiles to do better.
    Among few experts, too many routes would read the same weights again.
    """
    widens_much = shape.weights.code and shape.ffn > _NARROW_FFN
    return 2 if widens_much or shape.experts <= 4 * shape.top_k else 4


def _pins(device: Device, shape: Shape, tokens: int) -> int:
    """Whether holding the tokens in the L2 cache is likely to pay."""
    read_again = shape.top_k > shape.ep_size and not shape.weights.scales_rows
    return int(device.capability == 90 and read_again and tokens >= 128)


def _swapped_fp8_tile(device: Device, shape: Shape, tokens: int) -> GemmConfig | None:
    """For both GEMMs of a block FP8 layer with few rows per expert, if such tiles fill the GPU."""
    routes = shape.local_routes(tokens)
    tall = tall_group(shape.experts, routes)
    tiles = min(shape.experts, routes) * cdiv(shape.up_width, SPECIALIZED_FP8.block_n)
    fits = routes > INLINE_ROUTES and tall <= 32 and tiles >= 2 * device.sm_count
    if device.capability == 90 and shape.weights is BLOCK_FP8 and fits:
        return swapped_fp8_config(16 if tall <= 16 else 32)
    return None


def _wants_two_programs(down: GemmConfig, shape: Shape, tokens: int) -> bool:
    """Over a few steps, most of a tile's time is its stores. A second program hides them."""
    is_busy = shape.local_routes(tokens) >= 256 * shape.experts
    is_plain = bool(down.specialized) and not down.scatter and shape.weights is BF16
    return is_plain and is_busy and shape.ffn <= _NARROW_FFN


def default_layer(device: Device, shape: Shape, tokens: int) -> LayerConfig:
    routes = tokens * shape.top_k
    # With more routes than experts, most of the tiles that inline scheduling starts are empty.
    inline = routes <= min(INLINE_ROUTES, shape.experts * shape.ep_size)
    block, fp8 = 128 if routes > 8192 else 64, bool(shape.weights.activation_group)
    sched = SchedConfig(block, 128, int(inline), _pins(device, shape, tokens), int(fp8))
    if device.capability >= 90 and tokens <= _direct_tokens(shape) and routes <= shape.experts:
        return LayerConfig(sched, *_direct_gemms(device, shape, tokens))
    up, down = (default_gemm(device, *problem) for problem in gemm_problems(shape, tokens).values())
    if swapped := _swapped_fp8_tile(device, shape, tokens):
        up = down = swapped
    if up.specialized and (shape.weights.code or fp8):  # those kernels need a tile table
        sched = replace(sched, inline=0, chain=1)
    sched = replace(sched, apart=int(device.capability == 90 and not sched.inline))
    if shape.unordered and down.specialized and shape.local_routes(tokens) >= 64 * shape.experts:
        down = replace(down, scatter=1, overlap=0)
    if _wants_two_programs(down, shape, tokens):
        down = specialized_config(device, 128, 128, swap=0, programs=2) or down
    merges = wants_merge(device, shape, tokens) and not down.scatter
    if merges:
        up = tiles_to_merge(device, shape, tokens)[-1]
        down = down if down.specialized else replace(up, block_m=32, stages=5)
    if up.specialized and wants_pace(device, shape, tokens):  # which needs the wide tile
        up = specialized_config(device, up.block_m, 256, int(up.block_m < 128)) or up
    up = with_switches(replace(up, overlap=0), "up", device, shape, tokens)
    down = with_switches(down, "down", device, shape, tokens)
    if merges:
        down = merged(down, device, shape, tokens)
    ragged = up.specialized and is_ragged(device, shape, tokens)
    return LayerConfig(replace(sched, ragged=int(ragged)), up, down)
