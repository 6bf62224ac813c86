"""Which native configs are legal, which are worth trying, and the default rule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

from moetune.errors import IllegalConfigError
from moetune.kernels.config import (
    GemmConfig,
    LayerConfig,
    SchedConfig,
    flatten,
    parse_layer_config,
)
from moetune.kernels.resources import accumulator_registers, portable, smem_bytes
from moetune.kernels.sizes import power_of_two
from moetune.spec import FP8_BLOCK, Config, Device, Shape

INLINE_ROUTES = 64
_SIZES = (16, 32, 64, 128, 256)
_SPECIALIZED_ROWS = (32, 64, 96, 128, 160)


def _objection(gemm: GemmConfig, device: Device, itemsize: int) -> str | None:
    """Why the device cannot run this GEMM config, if it cannot."""
    if not {gemm.tma, gemm.swap, gemm.persistent, gemm.specialized} <= {0, 1}:
        return "tma, swap, persistent and specialized must be 0 or 1"
    if gemm.block_m not in (_SPECIALIZED_ROWS if gemm.specialized else _SIZES):
        return f"block_m cannot be {gemm.block_m}"
    if gemm.block_n not in _SIZES or gemm.block_k not in _SIZES:
        return "block_n and block_k must be powers of two from 16 to 256"
    if gemm.warps not in (1, 2, 4, 8, 16) or not 1 <= gemm.stages <= 16:
        return "warps must be a power of two up to 16, and stages from 1 to 16"
    if itemsize == 1 and (gemm.block_k != FP8_BLOCK or gemm.block_n > FP8_BLOCK):
        return "block FP8 needs block_k 128 and block_n up to 128, so that a step has one scale"
    if gemm.specialized:
        if device.capability != 90 and device.arch != "cpu":
            return f"the specialized kernel needs a Hopper GPU, not {device.name}"
        if (gemm.block_n, gemm.warps) not in ((128, 4), (256, 8)) or gemm.block_k != 64:
            return "the specialized kernel needs block_k 64 and block_n 128 or 256, 32 per warp"
        if gemm.stages < 2 or not gemm.tma or not gemm.persistent:
            return "the specialized kernel needs tma, persistent and at least 2 stages"
    if (needed := smem_bytes(gemm, device, itemsize)) > device.smem_bytes:
        return f"it needs {needed:,} bytes of shared memory; {device.name} has {device.smem_bytes:,}"
    if accumulator_registers(gemm, device) > 256:
        return "its accumulator does not fit in registers"
    return None


def check_gemm(name: str, gemm: GemmConfig, device: Device, itemsize: int) -> None:
    if objection := _objection(gemm, device, itemsize):
        raise IllegalConfigError(f"illegal config for {name}: {objection}")


@lru_cache(maxsize=4096)
def checked_layer_config(config: Config, device: Device, itemsize: int) -> LayerConfig:
    layer = parse_layer_config(config)
    sched = layer.sched
    if sched.block not in (32, 64, 128, 256) or sched.threads not in (64, 128, 256, 512, 1024):
        raise IllegalConfigError(
            "illegal config for the scheduler: block must be a power of two from 32 to 256, "
            "and threads one from 64 to 1024"
        )
    if sched.inline not in (0, 1):
        raise IllegalConfigError("illegal config for the scheduler: inline must be 0 or 1")
    check_gemm("the up GEMM", layer.up, device, itemsize)
    check_gemm("the down GEMM", layer.down, device, itemsize)
    return layer


def check_config(config: Config, device: Device, shape: Shape) -> None:
    checked_layer_config(config, device, shape.weight_itemsize)


def default_gemm(
    device: Device, groups: int, rows: int, n: int, k: int, itemsize: int = 2
) -> GemmConfig:
    """A config for `rows` rows in all, times one [n, k] matrix for each group."""
    per_group = rows / groups
    block_m = min(max(power_of_two(int(1.5 * per_group)), 16), 128)
    block_k = FP8_BLOCK if itemsize == 1 or block_m <= 32 else 64
    gemm = GemmConfig(block_m, 128, block_k, 3, 8 if block_m == 128 else 4)
    if device.capability >= 90:
        gemm = replace(gemm, tma=1, swap=int(block_m < 64))
    while _objection(gemm, device, itemsize):
        gemm = replace(gemm, stages=2, block_n=gemm.block_n // 2) 
    return gemm


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    rows, itemsize = tokens * shape.top_k, shape.weight_itemsize
    return LayerConfig(
        SchedConfig(128, 256, int(rows <= 16)),
        default_gemm(device, shape.experts, rows, shape.up_width, shape.hidden, itemsize),
        default_gemm(device, shape.experts, rows, shape.hidden, shape.ffn, itemsize),
    ).flat()


def _all_gemms() -> Iterator[GemmConfig]:
    for m, n, k, stages, warps, tma, swap, persistent in product(
        _SIZES[:4], _SIZES[1:], _SIZES[2:], (3, 4, 5), (4, 8), (0, 1), (0, 1), (0, 1)
    ):
        yield GemmConfig(m, n, k, stages, warps, tma, swap, persistent)


def gemm_space(
    device: Device, groups: int, rows: int, n: int, k: int, itemsize: int = 2
) -> list[GemmConfig]:
    limit = max(16, power_of_two(4 * rows // groups))
    return [g for g in _all_gemms() if g.block_m <= limit and not _objection(g, device, itemsize)]


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    rows, itemsize = tokens * shape.top_k, shape.weight_itemsize
    scheds = [SchedConfig(*values) for values in product((64, 128), (128, 256))]
    up = gemm_space(device, shape.experts, rows, shape.up_width, shape.hidden, itemsize)
    down = gemm_space(device, shape.experts, rows, shape.hidden, shape.ffn, itemsize)
    return {
        "sched": [flatten("sched", sched) for sched in scheds],
        "up": [flatten("up", gemm) for gemm in up],
        "down": [flatten("down", gemm) for gemm in down],
    }
