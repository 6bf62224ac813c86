"""The layer's plan: which kernels run, in which order, and what each does beside its main job.

It is a pure function of the problem, the config and the device. `layer.py` carries it out.
"""

from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from moetune.spec import Config, Device
from moetune.targets.native.config import GemmConfig, SchedConfig, parse_layer_config, unclustered
from moetune.targets.native.invariance import has_free_tiles
from moetune.targets.native.limits import (
    INLINE_ROUTES,
    UNCOUNTED_ROUTES,
    can_route,
    checked_layer_config,
)
from moetune.targets.native.resources import merged_tile, portable
from moetune.weights import WeightFormat


class Step(Enum):
    """One kernel, with the small launches that serve only it."""

    ROUTE = "route"  # from logits to ids and weights
    SORT = "sort"  # the routes by expert, and the tile tables
    QUANTIZE_TOKENS = "quantize_tokens"
    UP = "up"
    UP_DIRECT = "up_direct"
    UP_ROUTING = "up_routing"  # ROUTE and UP_DIRECT in one
    QUANTIZE_ACTIVATED = "quantize_activated"
    DOWN = "down"  # writes a row for each route, which COMBINE sums
    DOWN_DIRECT = "down_direct"  # sums the routes itself
    DOWN_SCATTER = "down_scatter"  # adds each row into the zeroed output
    MERGED = "merged"  # UP and DOWN in one
    COMBINE = "combine"


class Batch(Enum):
    """All that the choice of kernels takes from the number of routes."""

    TINY = "tiny"  # GEMM tiles can find their own rows
    SMALL = "small"  # the sort counts the routes itself
    LARGE = "large"  # a kernel counts them for the sort

    @classmethod
    def of(cls, routes: int) -> "Batch":
        if routes <= INLINE_ROUTES:
            return cls.TINY
        return cls.SMALL if routes <= UNCOUNTED_ROUTES else cls.LARGE


class LayerProblem(NamedTuple):
    """What the plan depends on, of one call."""

    batch: Batch
    gated: bool
    weights: WeightFormat
    # Whether the Hopper kernel can be built here, and can address that GEMM's tensors.
    hopper_serves_up: bool
    hopper_serves_down: bool
    interleaved: bool = False  # gate and up rows alternate
    routes_itself: bool = False  # the call brings logits, and no ids
    up_routes: bool = False  # see `routes_in_up`
    batch_invariant: bool = False  # the config is then from `invariant_config`
    in_bf16: bool = True  # the tokens are
    hopper_merges: bool = False  # the merged kernel has what the tensors need
    hopper_clusters: bool = False  # the clustered kernel can be built, and needs no bias
    doubles_up: bool = False  # with `up_routes`: see `routes_with_more_rows`


@dataclass(frozen=True)
class LayerPlan:
    steps: tuple[Step, ...]
    sched: SchedConfig
    up: GemmConfig  # as it runs, which may be the portable stand-in of the config's
    down: GemmConfig
    inline: bool  # there is no SORT: each tile finds its own rows
    sort_quantizes: bool  # SORT also quantises the tokens
    up_quantizes: bool  # UP writes its result as FP8
    may_pin: bool  # SORT may hold the tokens in the L2 cache
    keeps_results: bool  # DOWN's last rows may wait in the L2 cache for COMBINE
    chained: bool  # DOWN starts on the rows that are whole, while UP ends
    activates_as_hopper: bool  # the portable UP must match the Hopper kernel's bits


def runnable(
    config: GemmConfig, weights: WeightFormat, hopper_serves: bool, gated: bool = False
) -> GemmConfig:
    """A legal config itself, or the nearest that can run on this call's tensors."""
    if config.specialized:
        if hopper_serves:
            return config
        config = portable(config, weights)
    if weights.activation_group is not None:
        # The weights of one matrix instruction must have one scale.
        widest = weights.activation_group * (2 if gated and config.splits == 1 else 1)
        if config.block_n > widest:
            return replace(config, block_n=widest)
    return config


@lru_cache(maxsize=16384)
def plan_layer(problem: LayerProblem, config: Config, device: Device) -> LayerPlan:
    """Raises IllegalConfigError if the device cannot run the config."""
    weights = problem.weights
    layer = checked_layer_config(config, device, weights)
    inline = (
        bool(layer.sched.inline)
        and problem.batch is Batch.TINY
        and not (layer.up.direct or layer.down.scatter)
    )
    # The Hopper kernel needs a tile table.
    up = runnable(layer.up, weights, problem.hopper_serves_up and not inline, problem.gated)
    down = runnable(layer.down, weights, problem.hopper_serves_down and not inline)
    if not problem.hopper_clusters:
        down = unclustered(down)
    if not problem.in_bf16:
        down = replace(down, compact=0)
    if problem.interleaved:  # the kernel that adds a split's parts expects the gate columns first
        up = replace(up, splits=1)

    merges = bool(problem.hopper_merges and down.merged and up.specialized)
    if merges:
        up = down = merged_tile(up, down, device)
    elif problem.doubles_up:
        up = replace(up, block_n=2 * up.block_n)

    # The direct kernels widen the weights instead of quantising the activations.
    group = weights.activation_group
    up_reads_fp8 = weights.fp8_activations and not up.direct
    down_reads_fp8 = weights.fp8_activations and not down.direct
    sorts = not inline and not (up.direct and down.direct)
    sort_quantizes = sorts and up_reads_fp8 and group is not None and bool(layer.sched.quantize)
    pins_fp8 = sort_quantizes and bool(layer.sched.pin)
    # A tile can find a group's scale only if it holds the whole group.
    whole_groups = group is not None and (
        bool(up.specialized) or (up.width(problem.gated) == group and up.splits == 1)
    )
    # It would quantise its fp32 sums, where narrower tiles have to round them to 16 bits first.
    up_quantizes = down_reads_fp8 and whole_groups and not (up.direct or problem.batch_invariant)
    mixes_kernels = problem.batch_invariant and has_free_tiles(device, weights)

    steps = [Step.SORT] if sorts else []
    if up_reads_fp8 and not sort_quantizes:
        steps.append(Step.QUANTIZE_TOKENS)
    steps.append(Step.UP_DIRECT if up.direct else Step.UP)
    if down_reads_fp8 and not up_quantizes:
        steps.append(Step.QUANTIZE_ACTIVATED)
    steps += _down_steps(down)
    if merges:
        steps = [Step.SORT, Step.MERGED, Step.COMBINE]
    if problem.up_routes:
        steps[0] = Step.UP_ROUTING
    elif problem.routes_itself:
        steps.insert(0, Step.ROUTE)
    return LayerPlan(
        tuple(steps),
        layer.sched,
        up,
        down,
        inline=inline,
        sort_quantizes=sort_quantizes,
        up_quantizes=up_quantizes,
        # Only the combine or the scatter lets go of the tokens again.
        may_pin=sorts and not down.direct and (pins_fp8 or not weights.fp8_activations),
        keeps_results=not inline and Step.COMBINE in steps and down.splits == 1,
        chained=bool(layer.sched.chain and up.specialized and down.specialized)
        and not down.clustered
        and steps[-3:] == [Step.UP, Step.DOWN, Step.COMBINE],
        activates_as_hopper=mixes_kernels and not up.specialized,
    )


def routes_in_up(config: Config, routes: int, up_width: int, weights: WeightFormat) -> bool:
    """Whether the up kernel should stand in for the top-k kernel, given a plain router.

    Both GEMMs must be direct: any other layer sorts first, and needs its ids for that.
    """
    if not config.get("up_block_m") == config.get("down_block_m") == 1:
        return False
    return can_route(parse_layer_config(config).up, routes, up_width, weights)


def _down_steps(down: GemmConfig) -> list[Step]:
    if down.direct:
        return [Step.DOWN_DIRECT]
    if down.scatter:
        return [Step.DOWN_SCATTER]
    return [Step.DOWN, Step.COMBINE]
