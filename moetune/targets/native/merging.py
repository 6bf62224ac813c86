"""Where one kernel for both GEMMs is likely to pay, and with which tiles."""

from dataclasses import replace

from moetune.spec import Device, Shape
from moetune.targets.native.config import GemmConfig
from moetune.targets.native.limits import INLINE_ROUTES, SPECIALIZED_ROWS, specialized_step
from moetune.targets.native.space import specialized_config
from moetune.targets.native.traffic import tall_group
from moetune.weights.dense import SIXTEEN_BIT

_FFN = range(512, 2049)  # narrower activations are little traffic, and wider ones cannot be held
_EXPERTS = 32  # fewer do not make up two rounds
_HELD_CACHE_SHARE = 0.4  # of the L2 cache, for results in 16 bits; more would push out activations
# For each multiprocessor. An H100 has 25 GB/s. The merged kernel's producer cannot keep up with the
# 36 of an H200, where it is up to 6% slower than two kernels.
_MOST_GBS = 27
# Rows, weight rows and swap, up to each height of a tall group.
_TILES = {
    32: ((32, 128, 1), (96, 128, 1), (64, 128, 1)),
    96: ((96, 128, 1), (128, 256, 0), (128, 128, 0)),
    SPECIALIZED_ROWS[-1]: ((128, 128, 0), (128, 256, 0), (160, 256, 0)),
}


def _can_merge(shape: Shape) -> bool:
    step = specialized_step(shape.weights)
    return shape.weights in SIXTEEN_BIT and shape.hidden % step == shape.ffn % step == 0


def wants_merge(device: Device, shape: Shape, tokens: int) -> bool:
    """It pays while memory is the limit, from the first batch that is sorted."""
    routes = shape.local_routes(tokens)
    streams = routes > INLINE_ROUTES and tall_group(shape.experts, routes) <= max(_TILES)
    fits = shape.ffn in _FFN and shape.experts >= _EXPERTS
    keeps_up = 0 < (device.bandwidth_gbs or 0) <= _MOST_GBS * device.sm_count
    return device.capability == 90 and keeps_up and _can_merge(shape) and streams and fits


def tiles_to_merge(device: Device, shape: Shape, tokens: int) -> list[GemmConfig]:
    """The up tiles to try where merging is wanted: few, since a merged kernel is slow to compile.

    The last is the default. It is taller than uniform routing needs, which gains much under skew.
    """
    tall = tall_group(shape.experts, shape.local_routes(tokens))
    sizes = next(own for height, own in _TILES.items() if tall <= height)
    return [tile for size in sizes if (tile := specialized_config(device, *size))]


def merged(down: GemmConfig, device: Device, shape: Shape, tokens: int) -> GemmConfig:
    few = 2 * shape.local_routes(tokens) * shape.hidden <= _HELD_CACHE_SHARE * device.l2_bytes
    return replace(down, merged=1, held=int(few))


def merged_or_apart(
    down: GemmConfig, device: Device, shape: Shape, tokens: int
) -> list[GemmConfig]:
    """The search's other ways to run the default down GEMM."""
    if down.merged:
        return [replace(down, held=1 - down.held), replace(down, merged=0, held=0)]
    if down.specialized and not down.scatter and _can_merge(shape):
        return [merged(down, device, shape, tokens)]
    return []
