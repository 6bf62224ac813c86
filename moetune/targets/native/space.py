"""The native configs that are worth compiling, out of all the legal ones."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from moetune.spec import Device
from moetune.spec.sizes import cdiv, power_of_two
from moetune.targets.native.config import GemmConfig, SchedConfig
from moetune.targets.native.limits import (
    INLINE_ROUTES,
    SPECIALIZED_FP8,
    SPECIALIZED_ROWS,
    SPLITS,
    SWAPPED_FP8_ROWS,
    UNCOUNTED_ROUTES,
    WIDENING_ROWS,
    can_overlap,
    specialized_step,
    why_illegal_gemm,
    widening_run,
)
from moetune.targets.native.resources import (
    accumulator_registers,
    programs_per_sm,
    weights_per_thread,
)
from moetune.weights import BF16, BLOCK64_FP8, BLOCK_FP8, WeightFormat
from moetune.weights.dense import SIXTEEN_BIT

_KIB = 1024
_SHORTEST_PART = 512  # of a split K
_DIRECT_TOKENS = 8  # with more, too many routes read the same weights


def _portable(device: Device, weights: WeightFormat) -> Iterator[GemmConfig]:
    has_tma = device.capability >= 90
    for sizes, tma, swap, persistent in product(
        product((16, 32, 64, 128), (32, 64, 128, 256), (32, 64, 128, 256), range(2, 7), (2, 4, 8)),
        (0, 1) if has_tma else (0,),
        (0, 1),
        (0, 1),
    ):
        gemm = GemmConfig(*sizes, tma, swap, persistent)
        if _sensible(gemm, device, weights) and (
            device.capability != 90 or _sensible_on_hopper(gemm, weights)
        ):
            yield gemm


def _sensible(gemm: GemmConfig, device: Device, weights: WeightFormat) -> bool:
    stage_bytes = (gemm.block_m + gemm.block_n) * gemm.block_k * weights.itemsize
    return (
        # Fewer leave warps idle; more spill, and FP8 holds a second, unscaled product.
        4 <= accumulator_registers(gemm, device) <= 64 * weights.itemsize
        # Tall, narrow tiles read the rows again and again.
        and gemm.block_n >= gemm.block_m
        # Smaller steps spend their time on barriers.
        and stage_bytes >= 8 * _KIB
        # Swapping pays only while the rows do not fill a matrix instruction.
        and not (gemm.swap and gemm.block_m > 64)
        # Small tiles already overlap, because several programs share a multiprocessor.
        and not (gemm.persistent and gemm.block_m < 64)
        and (gemm.warps > 2 or gemm.block_n == 32)
    )


def _sensible_on_hopper(gemm: GemmConfig, weights: WeightFormat) -> bool:
    """What recorded H100 sweeps show to be within reach of the best."""
    row_bytes = gemm.block_k * weights.itemsize
    ring_bytes = (gemm.block_m + gemm.block_n) * row_bytes * gemm.stages
    return bool(
        gemm.stages >= 3
        # Less in flight does not cover the latency of memory.
        and ring_bytes >= 28 * _KIB * weights.itemsize
        and (gemm.swap or gemm.block_m >= 64)
        and (gemm.tma or (gemm.block_m <= 32 and gemm.block_k == 128) or gemm.block_n == 32)
        and (gemm.warps < 8 or gemm.block_m * gemm.block_n >= 128 * 128)
        and (gemm.block_n >= 128 or gemm.block_m == 16 or gemm.block_k == 128)
        # Large tiles run out of shared memory with long steps; small ones need them.
        and (row_bytes <= 256 if gemm.block_m > 16 else row_bytes >= 128 * weights.itemsize)
        and row_bytes >= 128
        and not (gemm.persistent and gemm.swap)
    )


def _widening(device: Device) -> Iterator[GemmConfig]:
    """For 4-bit weights. Only when swapped can they reach the product straight from registers."""
    for sizes, tma in product(
        product((16, 32, 64, 128), (128, 256), (64, 128, 256), (2, 3, 4, 5), (4, 8)),
        (0, 1) if device.capability >= 90 else (0,),
    ):
        gemm = GemmConfig(*sizes, tma, swap=1)
        # A step's widened weights need registers too.
        if accumulator_registers(gemm, device) <= 128 and weights_per_thread(gemm, device) <= 128:
            yield gemm


def widening_config(block_m: int, block_k: int, stages: int, persistent: int = 0) -> GemmConfig:
    """Of the Hopper kernel for 4-bit weights."""
    return GemmConfig(block_m, 128, block_k, stages, 4, 1, 1, persistent, specialized=1)


def _widening_on_hopper(device: Device, weights: WeightFormat) -> Iterator[GemmConfig]:
    """Programs hide each other's gaps, so a ring may not crowd out the second or the third."""
    for sizes in product(WIDENING_ROWS, (128, 256), (2, 3, 4), (0, 1)):
        gemm = widening_config(*sizes)
        if programs_per_sm(gemm, device, weights) >= (3 if gemm.block_m <= 64 else 2):
            yield gemm


def specialized_config(
    device: Device,
    block_m: int,
    block_n: int,
    swap: int,
    programs: int = 1,
    weights: WeightFormat = BF16,
) -> GemmConfig | None:
    """The deepest ring that lets this many programs share a multiprocessor."""
    block_k = specialized_step(weights)
    for stages in range(8, 2, -1):
        gemm = GemmConfig(block_m, block_n, block_k, stages, block_n // 32, 1, swap, 1, 1)
        fits = programs_per_sm(gemm, device, weights) >= programs
        if fits and not why_illegal_gemm(gemm, device, weights):
            return gemm
    return None


def _specialized(device: Device, weights: WeightFormat) -> Iterator[GemmConfig | None]:
    for block_m, (block_n, programs) in product(SPECIALIZED_ROWS, ((256, 1), (128, 1), (128, 2))):
        for swap in (0, 1) if block_m >= 128 else (1,):
            yield specialized_config(device, block_m, block_n, swap, programs, weights)


def swapped_fp8_config(block_m: int) -> GemmConfig:
    """Of the Hopper kernel in block FP8. A deeper ring would fit, but is slower."""
    return replace(SPECIALIZED_FP8, block_m=block_m, swap=1)


def for_narrow_blocks(gemm: GemmConfig) -> GemmConfig:
    """A block FP8 config, for blocks of 64. A step has half the bytes, so the ring is deeper."""
    if gemm.specialized:
        return GemmConfig(64, 128, 64, 5, 4, tma=1)
    return replace(gemm, block_n=min(gemm.block_n, 128), block_k=64, stages=gemm.stages + 1)


@cache
def _gemms(device: Device, weights: WeightFormat) -> list[GemmConfig]:
    if weights is BLOCK64_FP8:
        narrow = dict.fromkeys(map(for_narrow_blocks, _gemms(device, BLOCK_FP8)))
        return [gemm for gemm in narrow if not why_illegal_gemm(gemm, device, weights)]
    if weights.code and device.capability == 90:  # the portable kernel takes twice as long
        return list(_widening_on_hopper(device, weights))
    if weights.code:
        return [gemm for gemm in _widening(device) if not why_illegal_gemm(gemm, device, weights)]
    found = [
        gemm for gemm in _portable(device, weights) if not why_illegal_gemm(gemm, device, weights)
    ]
    if device.capability == 90 and weights is BLOCK_FP8:
        found += [SPECIALIZED_FP8, *map(swapped_fp8_config, SWAPPED_FP8_ROWS)]
    if device.capability == 90 and (weights in SIXTEEN_BIT or weights.scales_rows):
        found += filter(None, dict.fromkeys(_specialized(device, weights)))
    return found + [replace(gemm, overlap=1) for gemm in found if can_overlap(gemm, weights)]


def gemm_space(
    device: Device, groups: int, rows: int, n: int, k: int, weights: WeightFormat = BF16
) -> list[GemmConfig]:
    """The choices for `rows` rows in all, times one [n, k] matrix for each group."""
    per_group = rows / groups
    # Room above the mean for skewed routing; far below it, weights are read many times.
    tallest = max(32 if rows > INLINE_ROUTES else 16, power_of_two(min(int(5 * per_group), rows)))
    shortest = min(per_group / 2, 64)
    few_tiles = min(groups, rows) * cdiv(n, 128) < 8 * device.sm_count
    whole = [
        gemm
        for gemm in _gemms(device, weights)
        if shortest <= gemm.block_m <= tallest
        and (gemm.block_n > 32 or few_tiles)
        and gemm.block_k <= max(power_of_two(k), 128)
        and not (gemm.specialized and rows <= INLINE_ROUTES and not weights.code)
        and not (weights.code and gemm.persistent and widening_run(k) == 1)
    ]
    return whole + [split for gemm in whole for split in _splits(gemm, device, groups, rows, n, k)]


def _splits(
    gemm: GemmConfig, device: Device, groups: int, rows: int, n: int, k: int
) -> Iterator[GemmConfig]:
    """Where the tiles leave multiprocessors idle, the ways to split K that about fill them."""
    tiles = max(min(groups, rows), cdiv(rows, gemm.block_m)) * cdiv(n, gemm.block_n)
    # A part has few steps, so the depth of its ring matters little.
    if gemm.specialized or gemm.persistent or gemm.stages != 4 or gemm.block_n not in (64, 128):
        return
    splits = [split for split in SPLITS[1:] if tiles * split <= 2 * device.sm_count]
    for split in [split for split in splits if k >= _SHORTEST_PART * split][-2:]:
        yield replace(gemm, splits=split)


def direct_space(
    device: Device, part: str, tokens: int, k: int, weights: WeightFormat = BF16
) -> list[GemmConfig]:
    """The direct kernel's choices for the "up" or the "down" GEMM of a layer."""
    # A down program has rows of several experts, so it needs more of them.
    sizes = ((2, 4, 8), (1024, 2048)) if part == "up" else ((8, 16, 32), (256, 512, 1024))
    most = 128 if weights.scaled else 64
    gemms = [
        GemmConfig(1, block_n, block_k, 1, warps)
        for block_n, block_k, warps in product(*sizes, (2, 4, 8))
        if tokens <= _DIRECT_TOKENS and block_k <= max(power_of_two(k), sizes[1][0])
    ]
    gemms = [gemm for gemm in gemms if 32 <= weights_per_thread(gemm, device) <= most]
    if gemms and weights.code and part == "down":
        gemms += _widening_down(device, k)
    return gemms


def widening_down_config(block_k: int, warps: int) -> GemmConfig:
    """Of the direct Hopper kernel for 4-bit weights."""
    return GemmConfig(1, 16, block_k, 1, warps, specialized=1)


def _widening_down(device: Device, k: int) -> Iterator[GemmConfig]:
    for block_k, warps in product((256, 512, 1024), (8, 16)):
        if device.capability == 90 and block_k <= max(power_of_two(k), 256):
            yield widening_down_config(block_k, warps)


def _sched_sizes(device: Device, routes: int) -> list[tuple[int, int]]:
    """Routes and threads of a program. On Hopper, the others were at best as fast as these."""
    if device.capability != 90:
        return list(product((32, 64, 128), (128, 256)))
    return [(64, 128), (32, 256) if routes <= UNCOUNTED_ROUTES else (128, 128)]


def sched_space(device: Device, routes: int, switches: SchedConfig) -> list[SchedConfig]:
    """Each size with these switches. One more choice has none of pin, quantize and chain."""
    found = [
        replace(switches, block=block, threads=threads)
        for block, threads in _sched_sizes(device, routes)
    ]
    found.append(replace(switches, pin=0, quantize=0, chain=0))
    if routes <= INLINE_ROUTES:
        found.insert(0, SchedConfig(64, 128, inline=1, quantize=switches.quantize))
    return found
