"""Where the switches that spare the Hopper kernels memory traffic are likely to pay.

The default rule sets them, and so does the search for every tile. It also tries its default tile
with each of them flipped, which costs far fewer compilations than all combinations would.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from moetune.spec import Device, Shape
from moetune.targets.native.config import GemmConfig, unclustered
from moetune.targets.native.limits import SPECIALIZED_ROWS, specialized_step, why_illegal_gemm
from moetune.weights import WeightFormat

_TALLEST = SPECIALIZED_ROWS[-1]
_PREFETCHED_STEPS = 4  # up to here, the ring asks for a whole tile at once anyway
_COMPACT_FFN = 2048  # with wider experts, the results are too little of the traffic
_COMPACT_FFN_IN_4_BITS = 512  # that kernel has less time to spare for encoding
_PACED_UP_WIDTH = 512  # with wider experts, too few are under way at once to share tokens
_PACED_CACHE_SHARE = 0.5  # of the L2 cache; fewer tokens are mostly held there
_RAGGED_FP8_HIDDEN = 4096  # over a longer K, a short tile runs too far ahead of its expert's others


def tall_group(groups: int, rows: int, deviations: float = 2.5) -> float:
    """Under uniform routing few groups are larger, and each that is costs a second tile."""
    return rows / groups + deviations * math.sqrt(rows / groups)


def with_prefetch(
    gemm: GemmConfig, groups: int, rows: int, k: int, weights: WeightFormat
) -> GemmConfig:
    """It pays while memory is the limit, and a single tile reads most weights."""
    streams = tall_group(groups, rows) <= _TALLEST and not weights.code
    long = k > _PREFETCHED_STEPS * specialized_step(weights)
    return replace(gemm, prefetch=int(bool(gemm.specialized) and streams and long))


def _may_compact(gemm: GemmConfig, shape: Shape) -> bool:
    tiled = bool(gemm.specialized) and not (gemm.direct or gemm.scatter)
    return tiled and shape.weights.token_dtype == "bfloat16"


def _compacts(gemm: GemmConfig, shape: Shape, tokens: int) -> bool:
    narrow = shape.ffn <= (_COMPACT_FFN_IN_4_BITS if shape.weights.code else _COMPACT_FFN)
    return _may_compact(gemm, shape) and narrow and shape.local_routes(tokens) >= 16 * shape.experts


def wants_pace(device: Device, shape: Shape, tokens: int) -> bool:
    """For an up GEMM of 16-bit weights whose limit is memory, and that gathers tokens from there.

    Only the steps of the widest tile are long enough to hide the looks at the counter.
    """
    spills = 2 * tokens * shape.hidden > _PACED_CACHE_SHARE * device.l2_bytes
    shares = shape.up_width <= _PACED_UP_WIDTH and shape.top_k > shape.ep_size
    streams = tall_group(shape.experts, shape.local_routes(tokens)) <= 2 * _TALLEST
    return not shape.weights.scaled and spills and shares and streams


def _fitted(gemm: GemmConfig, device: Device, weights: WeightFormat) -> GemmConfig:
    """Compact rows need more shared memory for their exchange, which may cost a stage."""
    if gemm.compact and gemm.stages > 2 and why_illegal_gemm(unclustered(gemm), device, weights):
        return replace(gemm, stages=gemm.stages - 1)
    return gemm


def with_switches(
    gemm: GemmConfig, part: str, device: Device, shape: Shape, tokens: int
) -> GemmConfig:
    """For a layer's "up" or "down" GEMM."""
    k = shape.hidden if part == "up" else shape.ffn
    gemm = with_prefetch(gemm, shape.experts, shape.local_routes(tokens), k, shape.weights)
    if part == "up":
        wide = bool(gemm.specialized) and gemm.block_n == 256
        return replace(gemm, paced=int(wide and wants_pace(device, shape, tokens)))
    gemm = replace(gemm, compact=int(_compacts(gemm, shape, tokens)))
    return _fitted(gemm, device, shape.weights)


def with_one_flipped(
    gemm: GemmConfig, part: str, device: Device, shape: Shape, tokens: int
) -> Iterator[GemmConfig]:
    if gemm.specialized and not (shape.weights.code or gemm.merged):
        yield replace(gemm, prefetch=1 - gemm.prefetch)
    if gemm.paced:
        yield replace(gemm, paced=0)
    if part == "down" and _may_compact(gemm, shape) and (gemm.compact or gemm.block_m > 32):
        yield _fitted(replace(gemm, compact=1 - gemm.compact), device, shape.weights)


def may_be_ragged(device: Device, shape: Shape, tokens: int) -> bool:
    """Whether experts have enough tiles for `sched_ragged` to cut them in another way."""
    tall = tall_group(shape.experts, shape.local_routes(tokens))
    return device.capability == 90 and tall > (
        64 if shape.weights.activation_group else 2 * _TALLEST
    )


def is_ragged(device: Device, shape: Shape, tokens: int) -> bool:
    drifts = bool(shape.weights.activation_group) and shape.hidden > _RAGGED_FP8_HIDDEN
    return may_be_ragged(device, shape, tokens) and not drifts
