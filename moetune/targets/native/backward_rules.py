"""The rules of the layer's backward pass: its default config, legal ones and search space."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

from moetune.spec import Config, Device, Shape
from moetune.spec.sizes import power_of_two
from moetune.targets.native.backward_config import (
    DEFAULTS,
    ActivationGemmConfig,
    BackwardConfig,
    OuterConfig,
    can_fuse,
    checked_backward_config,
    flatten_part,
    parse_backward_config,
    why_illegal_outer,
)
from moetune.targets.native.config import GemmConfig
from moetune.targets.native.defaults import default_gemm
from moetune.targets.native.space import gemm_space
from moetune.weights import WeightFormat
from moetune.weights.dense import SIXTEEN_BIT

_HOPPER_OUTERS = (
    OuterConfig(128, 256, 64, 4, 8, specialized=1),
    OuterConfig(128, 256, 32, 8, 8, specialized=1),
    OuterConfig(128, 128, 64, 6, 8, specialized=1),
    OuterConfig(128, 128, 32, 8, 8, specialized=1),
)


@lru_cache(maxsize=4096)
def default_outer(
    device: Device, groups: int, rows: int, m: int, n: int, weights: WeightFormat
) -> OuterConfig:
    """For `rows` rows in all, summed into one [m, n] matrix for each group."""
    short = rows < 32 * groups
    if device.capability == 90 and weights in SIXTEEN_BIT and min(m, n) >= 128:
        # A wide tile reads the least, unless much of the last one would lie past the edge.
        narrow = -n % 256 >= 128 and n < 1024
        return _HOPPER_OUTERS[2 * narrow + short]
    block_m, block_n = (min(max(power_of_two(size), 16), 128) for size in (m, n))
    warps = 8 if block_m * block_n == 128 * 128 else 4
    outer = OuterConfig(block_m, block_n, 16 if short else 32, 3 if device.capability else 2, warps)
    return OuterConfig(32, 32, 16, 2, 2) if why_illegal_outer(outer, device, weights) else outer


def _outer_space(device: Device, weights: WeightFormat) -> list[OuterConfig]:
    tiles = ((64, 128, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8))
    portable = [
        OuterConfig(block_m, block_n, block_k, stages, warps)
        for (block_m, block_n, warps), block_k, stages in product(tiles, (32, 64), (3, 5))
    ]
    hopper = _HOPPER_OUTERS if device.capability == 90 else ()
    return [one for one in (*hopper, *portable) if not why_illegal_outer(one, device, weights)]


def _row_problems(shape: Shape, tokens: int) -> tuple[tuple[int, int, int, int], ...]:
    """The dact and the dx GEMM, each as groups, rows, n and k."""
    groups = shape.experts, shape.local_routes(tokens)
    return (*groups, shape.ffn, shape.hidden), (*groups, shape.hidden, shape.up_width)


def _dact_forms(gemm: GemmConfig, shape: Shape) -> Iterator[ActivationGemmConfig]:
    """The likelier first."""
    plain = ActivationGemmConfig(**vars(replace(gemm, overlap=0, splits=1)))
    if can_fuse(plain) and shape.gated:
        yield replace(plain, fuse=1)
    yield plain


def default_config(
    device: Device, shape: Shape, tokens: int, weights: WeightFormat | None = None
) -> Config:
    weights = weights or shape.weights
    dact, dx = (default_gemm(device, *one, weights) for one in _row_problems(shape, tokens))
    groups = shape.experts, shape.local_routes(tokens)
    return BackwardConfig(
        next(_dact_forms(dact, shape)),
        replace(dx, splits=1),
        default_outer(device, *groups, shape.hidden, shape.up_width, weights),
        default_outer(device, *groups, shape.hidden, shape.ffn, weights),
    ).flat()


def check_config(config: Config, device: Device, shape: Shape) -> None:
    checked_backward_config(config, device, shape.weights)


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    default = parse_backward_config(default_config(device, shape, tokens))
    dacts, dxs = (_worth_trying(gemm_space(device, *one)) for one in _row_problems(shape, tokens))
    outers = _outer_space(device, shape.weights)
    choices: dict[str, Sequence[GemmConfig | OuterConfig]] = {
        "dact": [default.dact, *(form for gemm in dacts for form in _dact_forms(gemm, shape))],
        "dx": [default.dx, *dxs],
        "dup": [default.dup, *outers],
        "ddown": [default.ddown, *outers],
    }
    return {
        part: [flatten_part(part, one) for one in dict.fromkeys(found)]
        for part, found in choices.items()
    }


def _worth_trying(gemms: list[GemmConfig]) -> list[GemmConfig]:
    """No cost model ranks these, so where the Hopper kernel is on offer it has few rivals."""
    whole = [gemm for gemm in gemms if gemm.splits == 1]
    if any(gemm.specialized for gemm in whole):
        return [gemm for gemm in whole if gemm.specialized or (gemm.stages == 4 and gemm.tma)]
    return whole


def brief(config: Config) -> Config:
    return Config({name: value for name, value in config.items() if DEFAULTS.get(name) != value})


def complete(config: Config) -> Config:
    return config | {name: value for name, value in DEFAULTS.items() if name not in config}
