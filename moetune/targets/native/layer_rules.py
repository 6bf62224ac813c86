"""The native layer's rules: its default config, its legal ones and its search space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from moetune.errors import IllegalConfigError
from moetune.spec import FP8_BLOCK, UNORDERED, Config, Device, Shape
from moetune.targets.native.clusters import clustered_choices
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig, flatten
from moetune.targets.native.defaults import (
    ONE_WARP,
    default_gemm,
    default_layer,
    gemm_problems,
    wants_one_warp,
)
from moetune.targets.native.limits import (
    can_route,
    checked_layer_config,
)
from moetune.targets.native.merging import merged_or_apart, tiles_to_merge
from moetune.targets.native.space import (
    direct_space,
    gemm_space,
    sched_space,
)
from moetune.targets.native.traffic import (
    may_be_ragged,
    tall_group,
    with_one_flipped,
    with_switches,
)
from moetune.weights import BLOCK_FP8


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    return default_layer(device, shape, tokens).flat()


def _may_scatter(shape: Shape) -> bool:
    """Whether the order of a token's additions is free, or cannot change their sum.

    Two terms have one sum in either order. But a key whose top-k equals E also serves a rank that
    holds fewer experts than the model's top-k, where a token may have more than two routes.
    """
    return shape.unordered or shape.top_k <= min(2, shape.experts - 1)


def check_config(config: Config, device: Device, shape: Shape) -> None:
    layer = checked_layer_config(config, device, shape.weights)
    if layer.down.scatter and not _may_scatter(shape):
        raise IllegalConfigError(
            f"with down_scatter this layer's results would not repeat; it is for {UNORDERED} rows"
        )


def _may_chain(device: Device, shape: Shape, tokens: int) -> bool:
    """Chained kernels are binaries of their own, and gain only where both are the Hopper kernel."""
    return tall_group(shape.experts, shape.local_routes(tokens)) > 32 and device.capability == 90


def _sched_choices(
    device: Device, shape: Shape, tokens: int, default: SchedConfig
) -> list[SchedConfig]:
    hopper = device.capability == 90
    widens = bool(shape.weights.code) and hopper
    sorting = replace(default, inline=0, chain=int(widens or default.chain), apart=int(hopper))
    scheds = sched_space(device, tokens * shape.top_k, sorting)
    if widens:  # that kernel needs a tile table
        scheds = [sched for sched in scheds if not sched.inline]
    elif sorting.chain or _may_chain(device, shape, tokens):
        scheds.append(replace(sorting, chain=1 - sorting.chain))
    if may_be_ragged(device, shape, tokens):
        scheds.append(replace(sorting, ragged=1 - sorting.ragged))
    return list(dict.fromkeys(scheds))


def _direct_choices(device: Device, shape: Shape, tokens: int, part: str) -> list[GemmConfig]:
    k, routes = gemm_problems(shape, tokens)[part][3], tokens * shape.top_k
    direct = direct_space(device, part, tokens, k, shape.weights)
    if part == "down" or tokens > 1:
        return direct
    if wants_one_warp(shape, tokens):
        return [ONE_WARP]
    # Trials are given their routes, so they would miss what it costs an engine to route apart.
    return [up for up in direct if can_route(up, routes, shape.up_width, shape.weights)] or direct


def _gemm_choices(
    device: Device, shape: Shape, tokens: int, part: str, layer: LayerConfig
) -> list[GemmConfig]:
    problem, default = gemm_problems(shape, tokens)[part], getattr(layer, part)
    gemms = [default_gemm(device, *problem), *gemm_space(device, *problem)]
    if shape.weights is BLOCK_FP8 and not (part == "up" and shape.gated):
        # The widest would run as narrower ones.
        gemms = [gemm for gemm in gemms if gemm.specialized or gemm.block_n <= FP8_BLOCK]
    if part == "up":
        gemms = [replace(gemm, overlap=0) for gemm in gemms]
        if layer.down.merged:
            tiles = tiles_to_merge(device, shape, tokens)
            gemms = [gemm for gemm in gemms if not gemm.specialized or gemm in tiles]
    elif _may_scatter(shape) and shape.local_routes(tokens) >= 16 * shape.experts:
        gemms += [replace(gemm, scatter=1, overlap=0, splits=1) for gemm in gemms]
    if part == "down":
        gemms += clustered_choices(device, shape.experts, shape.local_routes(tokens), shape.weights)
    gemms = [with_switches(gemm, part, device, shape, tokens) for gemm in gemms]
    flipped = [default, *with_one_flipped(default, part, device, shape, tokens)]
    if part == "down":
        flipped += merged_or_apart(default, device, shape, tokens)
    return list(dict.fromkeys([*gemms, *flipped, *_direct_choices(device, shape, tokens, part)]))


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    layer = default_layer(device, shape, tokens)
    scheds = _sched_choices(device, shape, tokens, layer.sched)
    space = {"sched": [flatten("sched", sched) for sched in scheds]}
    for part in ("up", "down"):
        gemms = _gemm_choices(device, shape, tokens, part, layer)
        space[part] = [flatten(part, gemm) for gemm in gemms]
    return space
