"""The backward pass's config: four GEMMs, stored as flat fields."""

from dataclasses import MISSING, dataclass, fields
from functools import lru_cache
from typing import Any

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device
from moetune.targets.native.config import GemmConfig, SchedConfig, whole_number
from moetune.targets.native.limits import why_illegal_gemm
from moetune.weights import WeightFormat

_SIZES = (16, 32, 64, 128, 256)
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class ActivationGemmConfig(GemmConfig):
    fuse: int = 0  # 1: the epilogue goes on through the activation, so this product is not stored


@dataclass(frozen=True)
class OuterConfig:
    """A GEMM that sums over each group's rows, as a weight's gradient does."""

    block_m: int  # of the result; in a layer, along H
    block_n: int
    block_k: int  # rows in a step
    stages: int
    warps: int
    specialized: int = 0  # Hopper: producer and consumer warps, and stores that overlap


@dataclass(frozen=True)
class BackwardConfig:
    """Each GEMM is named after the gradient that it gives."""

    dact: ActivationGemmConfig  # the activated rows'
    dx: GemmConfig  # the tokens'
    dup: OuterConfig  # the up weights'
    ddown: OuterConfig

    def flat(self) -> Config:
        parts = [flatten_part(name, part) for name, part in vars(self).items()]
        return Config({name: value for part in parts for name, value in part.items()})


_PARTS: dict[str, Any] = {part.name: part.type for part in fields(BackwardConfig)}
DEFAULTS = {
    f"{part}_{field.name}": field.default
    for part, kind in _PARTS.items()
    for field in fields(kind)
    if field.default is not MISSING
}
# The sort is a few thousandths of this pass, so it is not tuned.
SORT = SchedConfig(128, 128)


def flatten_part(part: str, config: GemmConfig | OuterConfig) -> Config:
    return Config({f"{part}_{name}": value for name, value in vars(config).items()})


@lru_cache(maxsize=4096)
def parse_backward_config(config: Config) -> BackwardConfig:
    left = DEFAULTS | dict(config)
    try:
        parts = {
            part: kind(*(_take(left, f"{part}_{field.name}") for field in fields(kind)))
            for part, kind in _PARTS.items()
        }
    except KeyError as error:
        raise IllegalConfigError(f"the config lacks {error.args[0]}") from None
    if left:
        raise IllegalConfigError(f"the config has unknown fields: {', '.join(sorted(left))}")
    return BackwardConfig(**parts)


def settings_by_part(config: Config) -> dict[str, tuple[tuple[str, int], ...]]:
    """Every field of each part that a whole config, or one part's choice, has."""
    left = DEFAULTS | dict(config)
    try:
        return {
            part: tuple((one.name, _take(left, f"{part}_{one.name}")) for one in fields(kind))
            for part, kind in _PARTS.items()
            if f"{part}_block_m" in config
        }
    except KeyError as error:
        raise IllegalConfigError(f"the config lacks {error.args[0]}") from None


def parse_outer_config(config: Config) -> OuterConfig:
    try:
        return OuterConfig(**{name: whole_number(name, value) for name, value in config.items()})
    except TypeError as error:
        raise IllegalConfigError(f"this is not the config of a 2d x 2d GEMM: {error}") from None


def _take(values: dict[str, Any], name: str) -> int:
    return whole_number(name, values.pop(name))


def can_fuse(gemm: GemmConfig) -> bool:
    """Whether training's epilogues have a form for this tile.

    Two programs of the smallest share a multiprocessor, so one multiplies while the other stores.
    """
    fits = (gemm.block_m, gemm.block_n) in ((128, 128), (128, 256), (160, 256))
    return fits and bool(gemm.specialized) and not (gemm.swap or gemm.overlap)


def outer_smem_bytes(outer: OuterConfig, weights: WeightFormat) -> int:
    """An upper bound of one program's shared memory."""
    itemsize, area = weights.bits // 8, outer.block_m * outer.block_n
    ring = outer.stages * outer.block_k * (outer.block_m + outer.block_n) * itemsize
    if outer.specialized:
        return ring + area * itemsize // 2 + _BARRIER_BYTES
    return max(ring, area * itemsize) + outer.stages * outer.block_k * 4


def why_illegal_outer(outer: OuterConfig, device: Device, weights: WeightFormat) -> str | None:
    if not {outer.block_m, outer.block_n, outer.block_k} <= set(_SIZES):
        return "block_m, block_n and block_k must be powers of two from 16 to 256"
    if outer.warps not in (1, 2, 4, 8, 16) or not 1 <= outer.stages <= 16:
        return "warps must be a power of two up to 16, and stages from 1 to 16"
    if outer.specialized not in (0, 1):
        return "specialized must be 0 or 1"
    if outer.specialized:
        if device.capability != 90 and device.arch != "cpu":
            return f"the specialized kernel needs a Hopper GPU, not {device.name}"
        if (outer.block_m, outer.warps) != (128, 8) or outer.block_n < 128 or outer.stages < 2:
            return "the specialized kernel is 128 x 128 or 256, with 8 warps and 2 stages or more"
        if outer.block_k not in (32, 64):
            return "the specialized kernel needs a block_k of 32 or 64"
    if (needed := outer_smem_bytes(outer, weights)) > device.smem_bytes:
        return (
            f"it needs {needed:,} bytes of shared memory; {device.name} has {device.smem_bytes:,}"
        )
    if outer.block_m * outer.block_n > 256 * outer.warps * device.warp_size:
        return "its accumulator does not fit in registers"
    return None


def _why_illegal_part(part: Any, device: Device, weights: WeightFormat) -> str | None:
    if isinstance(part, OuterConfig):
        return why_illegal_outer(part, device, weights)
    if part.scatter or part.splits != 1:
        return "the backward pass neither scatters nor splits"
    if isinstance(part, ActivationGemmConfig):
        if part.overlap:
            return "a GEMM that gathers cannot overlap"
        if part.fuse not in (0, int(can_fuse(part))):
            return "fuse must be 0, or 1 for a specialized tile from 128 x 256 with no swap"
    return why_illegal_gemm(part, device, weights)


@lru_cache(maxsize=4096)
def checked_backward_config(
    config: Config, device: Device, weights: WeightFormat
) -> BackwardConfig:
    parsed = parse_backward_config(config)
    for name, part in vars(parsed).items():
        if reason := _why_illegal_part(part, device, weights):
            raise IllegalConfigError(f"illegal config for the {name} GEMM: {reason}")
    return parsed
