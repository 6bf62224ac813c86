"""The native target's rules: its default config, its legal ones and its search space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from moetune.kernels.config import GemmConfig, LayerConfig, SchedConfig, flatten
from moetune.kernels.limits import INLINE_ROUTES, checked_layer_config, objection
from moetune.kernels.sizes import cdiv, power_of_two
from moetune.kernels.space import gemm_space, sched_space, specialized_config
from moetune.spec import FP8_BLOCK, Config, Device, Shape


def _problems(shape: Shape, tokens: int) -> dict[str, tuple[int, int, int, int, int]]:
    """Each GEMM as groups, rows, n, k and bytes per weight."""
    experts, rows, itemsize = shape.experts, tokens * shape.top_k, shape.weight_itemsize
    return {
        "up": (experts, rows, shape.up_width, shape.hidden, itemsize),
        "down": (experts, rows, shape.hidden, shape.ffn, itemsize),
    }


def _decode_gemm(device: Device, block_m: int, tiles: int, k: int, itemsize: int) -> GemmConfig:
    """For few rows. `tiles` counts those of 128 weight rows."""
    share = tiles / device.sm_count
    if share <= 0.25 and block_m == 16 and itemsize == 2:
        # Narrow tiles, since wide ones would leave most multiprocessors idle.
        return GemmConfig(16, 32, 256, 6, 4, swap=1)
    if share <= 0.5 and itemsize == 1:
        # FP8 steps are half the bytes, so they need a wide tile and a deep ring.
        return GemmConfig(block_m, 128, 128, 6, 4, tma=1, swap=1)
    if share <= 0.5:
        return GemmConfig(block_m, 64, 128, 5, 4, tma=1, swap=1)
    # In a short kernel, two programs to a multiprocessor hide each other's start and end.
    stages = 3 if share < 8 or k <= 512 else 5
    return GemmConfig(block_m, 128, 128, stages, 4, tma=1, swap=1)


def _tma_gemm(device: Device, groups: int, rows: int, n: int, k: int, itemsize: int) -> GemmConfig:
    # Under uniform routing few groups are larger than this, and each that is costs a second tile.
    tall = rows / groups + 2.5 * (rows / groups) ** 0.5
    if tall <= 32:
        tiles = min(groups, rows) * cdiv(n, 128)
        return _decode_gemm(device, 16 if tall <= 16 else 32, tiles, k, itemsize)
    if itemsize == 1:
        short = k <= 1024  # a tile's start and end are then much of its time
        return GemmConfig(64, 128, 128, 3 if short else 4, 4, tma=1, persistent=int(short))
    if device.capability == 90:
        # A tile shrinks to its rows, so spare height costs little. With very many tiles to an
        # expert it saves none either.
        block_m = 96 if tall <= 96 else 128 if tall <= 128 or tall > 640 else 160
        # With few rows and a short reduction, a deep ring matters more than a wide tile.
        block_n = 128 if block_m == 96 and (tall <= 64 or k < 2048) else 256
        if gemm := specialized_config(device, block_m, block_n, swap=int(block_m == 96)):
            return gemm
    if tall <= 64:
        return GemmConfig(64, 128, 128, 4, 4, tma=1, swap=1)
    return GemmConfig(128, 128, 64, 3, 8, tma=1)


def default_gemm(
    device: Device, groups: int, rows: int, n: int, k: int, itemsize: int = 2
) -> GemmConfig:
    """A config for `rows` rows in all, times one [n, k] matrix for each group."""
    if device.capability >= 90 and itemsize <= 2:
        gemm = _tma_gemm(device, groups, rows, n, k, itemsize)
    else:
        block_m = min(max(power_of_two(3 * rows // (2 * groups)), 16), 128)
        block_k = FP8_BLOCK if itemsize == 1 else 64
        stages = 3 if device.capability else 2
        gemm = GemmConfig(block_m, 128, block_k, stages, 8 if block_m == 128 else 4)
    while objection(gemm, device, itemsize):
        if gemm.stages > 2:
            gemm = replace(gemm, stages=gemm.stages - 1)
        else:
            gemm = GemmConfig(16, 32, FP8_BLOCK if itemsize == 1 else 32, 2, 2)
            break
    return gemm


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    routes = tokens * shape.top_k
    # With more routes than experts, most of the tiles that inline scheduling starts are empty.
    inline = routes <= min(INLINE_ROUTES, shape.experts)
    sched = SchedConfig(128 if routes > 8192 else 64, 128, int(inline))
    up, down = (default_gemm(device, *problem) for problem in _problems(shape, tokens).values())
    return LayerConfig(sched, up, down).flat()


def check_config(config: Config, device: Device, shape: Shape) -> None:
    checked_layer_config(config, device, shape.weight_itemsize)


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    space = {"sched": [flatten("sched", sched) for sched in sched_space(tokens * shape.top_k)]}
    for part, problem in _problems(shape, tokens).items():
        gemms = dict.fromkeys([default_gemm(device, *problem), *gemm_space(device, *problem)])
        space[part] = [flatten(part, gemm) for gemm in gemms]
    return space
