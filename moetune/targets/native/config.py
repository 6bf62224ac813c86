"""The native config: a bundle for the scheduler and the two GEMMs, stored as flat fields."""

from dataclasses import MISSING, dataclass, fields, replace
from functools import lru_cache
from typing import Any

from moetune.errors import IllegalConfigError
from moetune.spec import Config
from moetune.weights import WeightFormat

CLUSTER_ROWS = 256


@dataclass(frozen=True)
class SchedConfig:
    """The kernel that sorts routes by expert and writes the tile tables."""

    block: int  # routes per program
    threads: int
    inline: int = 0  # 1: with few routes, launch no scheduler; each GEMM tile finds its own rows
    pin: int = 0  # 1: hold the first tokens in the L2 cache, since each is read top-k times
    quantize: int = 0  # 1: quantise the tokens to FP8 in the same launch
    chain: int = 0  # 1: the down GEMM starts on the rows that are whole, while the up GEMM ends
    ragged: int = 0  # 1: an expert's tiles may differ in height, so that fewer rows are padding
    apart: int = 0  # 1: programs of their own write the tile tables, while the others sort


@dataclass(frozen=True)
class GemmConfig:
    """One grouped GEMM. Switches are 0 or 1."""

    block_m: int  # rows (routes) per tile; 1 picks the direct kernel
    block_n: int  # weight rows per tile; in a gated GEMM, gate and up rows together
    block_k: int
    stages: int
    warps: int
    tma: int = 0  # load through tensor descriptors where strides allow, else through pointers
    swap: int = 0  # weights on the wide side of the matrix instruction, for few rows per expert
    persistent: int = 0  # programs loop over tiles, with loads pipelined across them
    specialized: int = 0  # Hopper: producer and consumer warps; tiles shrink to fit their rows
    overlap: int = 0  # specialized: store each tile's result while the next is multiplied
    splits: int = 1  # portable: programs that share a tile, each with a part of K
    scatter: int = 0  # down: add weighted rows straight into the output, with no combine
    compact: int = 0  # down, specialized: pass the rows to the combine in 12 or 10 bits a value
    prefetch: int = 0  # specialized: ask for two steps' weights at a time
    paced: int = 0  # up, specialized: programs keep in step, to find each other's tokens cached
    merged: int = 0  # down, specialized: run in the up GEMM's kernel, and with its tile
    held: int = 0  # merged: results wait in the L2 cache too, which shortens the rounds

    def width(self, gated: bool) -> int:
        """Output columns per tile."""
        return self.block_n // 2 if gated else self.block_n

    @property
    def direct(self) -> bool:
        """Whether each route is multiplied on its own, with no tiles and no matrix instructions."""
        return self.block_m == 1

    @property
    def clustered(self) -> bool:
        """Whether two multiprocessors share each tile, and one copy of its weights."""
        return bool(self.specialized) and self.block_m == CLUSTER_ROWS

    def granule(self, weights: WeightFormat, ragged: bool = False) -> int:
        """The steps in which a tile's cost follows its number of rows."""
        if not self.specialized or self.clustered:
            return self.block_m
        if not weights.activation_group:
            return min(self.block_m, 32)
        # Either consumer of a block FP8 tile takes half its rows. Equal tiles may keep both busy
        # for few rows, but over a long K only they keep pace, and so share their weights.
        return self.block_m // 2 if ragged else 1


TRAFFIC_SWITCHES = ("compact", "prefetch", "paced", "merged", "held")


def without_traffic_switches(gemm: GemmConfig) -> GemmConfig:
    return replace(gemm, **dict.fromkeys(TRAFFIC_SWITCHES, 0))


def unclustered(gemm: GemmConfig) -> GemmConfig:
    """What one multiprocessor runs of a clustered tile. It also stands in for such a tile."""
    return replace(gemm, block_m=CLUSTER_ROWS // 2) if gemm.clustered else gemm


@dataclass(frozen=True)
class LayerConfig:
    sched: SchedConfig
    up: GemmConfig
    down: GemmConfig

    def flat(self) -> Config:
        return flatten("sched", self.sched) | flatten("up", self.up) | flatten("down", self.down)


def _defaults(prefix: str, kind: type) -> dict[str, int]:
    return {prefix + one.name: one.default for one in fields(kind) if one.default is not MISSING}


_GEMM_DEFAULTS = _defaults("", GemmConfig)
_LAYER_DEFAULTS = {
    **_defaults("sched_", SchedConfig),
    **_defaults("up_", GemmConfig),
    **_defaults("down_", GemmConfig),
}
_DEFAULTS = _GEMM_DEFAULTS | _LAYER_DEFAULTS


@lru_cache(maxsize=16384)
def fields_in_use(config: Config) -> Config:
    """A layer's or a bare GEMM's config, without the fields that are at their defaults."""
    return Config({name: value for name, value in config.items() if _DEFAULTS.get(name) != value})


@lru_cache(maxsize=16384)
def all_fields(config: Config) -> Config:
    """The inverse of `fields_in_use`."""
    defaults = _GEMM_DEFAULTS if "block_m" in config else _LAYER_DEFAULTS
    return config | {name: value for name, value in defaults.items() if name not in config}


@lru_cache(maxsize=8192)
def flatten(part: str, config: SchedConfig | GemmConfig) -> Config:
    """One part's fields under their stored names, such as `up_block_m`."""
    return Config({f"{part}_{name}": value for name, value in vars(config).items()})


def whole_number(name: str, value: object) -> int:
    if not isinstance(value, int):
        raise IllegalConfigError(f"{name} must be a whole number, not {value!r}")
    return int(value)


@lru_cache(maxsize=4096)
def parse_layer_config(config: Config) -> LayerConfig:
    """Read stored fields. A switch that is absent is off, so older configs stay valid."""
    left = dict(config)
    parts: dict[str, Any] = {}
    for part, kind in (("sched", SchedConfig), ("up", GemmConfig), ("down", GemmConfig)):
        values = {}
        for field in fields(kind):
            name = f"{part}_{field.name}"
            value = left.pop(name, field.default)
            if value is MISSING:
                raise IllegalConfigError(f"the config lacks {name}")
            values[field.name] = whole_number(name, value)
        parts[part] = kind(**values)
    if left:
        raise IllegalConfigError(f"the config has unknown fields: {', '.join(sorted(left))}")
    return LayerConfig(**parts)
