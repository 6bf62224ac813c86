"""Batch invariance: from any config to the nearest whose arithmetic every token count shares.

Tensor cores add a row's products to its sum in the order of K, whatever the tile's shape, so tiles
may follow the batch. These choices do change a row's bits:

- The direct kernels and splits add in other orders, and a scatter rounds each route's share.
- Compact rows round their smallest values.
- In FP8, Hopper's two matrix instructions keep different numbers of bits.
- With a scale to a row, the Hopper kernel sums all of K in those few bits and the portable one does
  not. With 4-bit weights, the two widen in different ways.

`kernels/plan.py` settles the rest: the activation's instructions, and where FP8 is rounded.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from moetune.spec import Config, Device
from moetune.spec.sizes import power_of_two
from moetune.targets.native.config import GemmConfig, LayerConfig, fields_in_use
from moetune.targets.native.defaults import default_gemm
from moetune.targets.native.limits import (
    SPECIALIZED_ROWS,
    WIDENING_ROWS,
    checked_layer_config,
    steps_outward,
    why_illegal_gemm,
)
from moetune.targets.native.space import specialized_config, widening_config
from moetune.weights import FP32, WeightFormat

_HOPPER = 90
_FIXED_TILE_ROWS = 32  # for each expert: a batch between decode and prefill
_NARROWEST = 32
# Triton uses the warp-group instruction where this many warps have this many rows of a product.
_GROUP_WARPS, _GROUP_ROWS = 4, 64


class LayerSizes(NamedTuple):
    experts: int
    hidden: int
    ffn: int
    gated: bool


def has_free_tiles(device: Device, weights: WeightFormat) -> bool:
    """Whether tiles may follow the batch. Elsewhere, one binary serves every token count."""
    return device.capability == _HOPPER and weights is not FP32


def routes_class(config: Config, routes: int) -> int:
    """All that the mapping takes from the number of routes. Only a direct GEMM needs a new tile."""
    has_direct = 1 in (config.get("up_block_m"), config.get("down_block_m"))
    return power_of_two(max(routes, 1)) if has_direct else 0


def invariant_config(
    config: Config, device: Device, weights: WeightFormat, sizes: LayerSizes, routes: int
) -> Config:
    """Raises IllegalConfigError if the device cannot run `config` itself."""
    return _mapped(config, device, weights, sizes, routes_class(config, routes))


@lru_cache(maxsize=16384)
def _mapped(
    config: Config, device: Device, weights: WeightFormat, sizes: LayerSizes, routes: int
) -> Config:
    layer = checked_layer_config(config, device, weights)
    up_width = sizes.ffn * (1 + sizes.gated)

    def by_rule(rows: int) -> tuple[GemmConfig, GemmConfig]:
        return (
            default_gemm(device, sizes.experts, rows, up_width, sizes.hidden, weights),
            default_gemm(device, sizes.experts, rows, sizes.hidden, sizes.ffn, weights),
        )

    if has_free_tiles(device, weights):
        up = by_rule(routes)[0] if layer.up.direct else layer.up
        down = by_rule(routes)[1] if layer.down.direct else layer.down
        up = _in_order(_nearest_tile(up, device, weights, sizes.gated), weights, sizes.hidden)
        down = _in_order(_nearest_tile(down, device, weights, gated=False), weights, sizes.ffn)
        # Inline scheduling has only the portable kernel. A direct config never chose a scheduler.
        inline = not _needs_hopper_kernel(weights) and (layer.up.direct or layer.sched.inline)
    else:
        up, down = by_rule(_FIXED_TILE_ROWS * sizes.experts)
        inline = False
    sched = replace(layer.sched, inline=int(inline))
    return fields_in_use(LayerConfig(sched, up, down).flat())


def _in_order(gemm: GemmConfig, weights: WeightFormat, k: int) -> GemmConfig:
    """A tile that takes K from left to right."""
    return replace(gemm, block_k=128) if weights.code and steps_outward(gemm, k) else gemm


def _needs_hopper_kernel(weights: WeightFormat) -> bool:
    """Where weights rule it out, they do at every token count, and its stand-in has one step."""
    return bool(weights.code) or weights.scales_rows


def _nearest_tile(
    gemm: GemmConfig, device: Device, weights: WeightFormat, gated: bool
) -> GemmConfig:
    gemm = replace(gemm, scatter=0, compact=0)
    if gemm.specialized:
        return gemm
    if _needs_hopper_kernel(weights):
        return _hopper_tile(gemm.block_m, device, weights)
    if weights.activation_group:
        gemm = _with_warp_groups(replace(gemm, splits=1), weights.activation_group, gated)
    elif gemm.splits > 1:
        gemm = _unsplit(gemm)
    while gemm.stages > 1 and why_illegal_gemm(gemm, device, weights):
        gemm = replace(gemm, stages=gemm.stages - 1)
    return gemm


def _hopper_tile(rows: int, device: Device, weights: WeightFormat) -> GemmConfig:
    heights = WIDENING_ROWS if weights.code else SPECIALIZED_ROWS
    height = next((one for one in heights if one >= rows), heights[-1])
    if weights.code:
        return widening_config(height, 256 if height <= 16 else 128, 2, 0)
    gemm = specialized_config(device, height, 128, 1, weights=weights)
    assert gemm is not None
    return gemm


def _with_warp_groups(gemm: GemmConfig, group: int, gated: bool) -> GemmConfig:
    """A block FP8 tile that is multiplied by the Hopper kernel's instruction."""
    rows = min(gemm.width(gated), group) if gemm.swap else gemm.block_m
    if rows >= _GROUP_ROWS and gemm.warps >= _GROUP_WARPS:
        return gemm
    block_m, block_n = min(gemm.block_m, _GROUP_ROWS), _GROUP_ROWS * (1 + gated)
    return replace(gemm, block_m=block_m, block_n=block_n, warps=_GROUP_WARPS, swap=1)


def _unsplit(gemm: GemmConfig) -> GemmConfig:
    """Narrower tiles give as many programs as the split did."""
    block_n = gemm.block_n // gemm.splits
    if block_n > _NARROWEST or gemm.block_m > _NARROWEST:
        return replace(gemm, block_n=max(block_n, _NARROWEST), splits=1)
    # With so few rows of weights, only long steps keep enough loads in flight.
    return GemmConfig(gemm.block_m, _NARROWEST, 256, 6, 4, swap=1)
