"""`bench block-m`: what padding each group to the tile height costs, for each height."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moetune.bench.contest import OURS, Call, compete, seeded_normal
from moetune.bench.layer import match_of
from moetune.bench.report import Report, Row, roofline_us
from moetune.ops import reference
from moetune.runtime import ops
from moetune.runtime.resolver import Resolver
from moetune.spec import Device, Shape
from moetune.targets.native import resources
from moetune.targets.native.config import GemmConfig, parse_layer_config
from moetune.tuner.routing import Routing

HEIGHTS = {f"{OURS}-padded-{block_m}": block_m for block_m in (16, 32, 64, 128)}

Product = tuple[Tensor, Tensor]  # the output, and where in it the real rows lie


def run(report: Report, cases: Sequence[tuple[Shape, int, str]], location: str | None) -> None:
    """The unpadded kernel runs with the config that the layer's down GEMM resolves to."""
    card, device = report.card, report.card.device
    resolver = Resolver.read_once(location, device)
    for shape, tokens, distribution in cases:
        normal = seeded_normal(card, shape.dtype)
        rows, n, k = tokens * shape.top_k, shape.hidden, shape.ffn
        sizes = _group_sizes(shape, tokens, distribution).to(card.place)
        a, b = normal(rows, k), normal(shape.experts, n, k).mul_(k**-0.5).mT
        found = resolver.resolve(device, shape, tokens)
        # A bare GEMM has no combine to serve, and no up GEMM to share a kernel with.
        down = parse_layer_config(found.config).down
        chosen = replace(down, scatter=0, compact=0, merged=0, held=0)
        contenders = {OURS: partial(_bind, chosen, 1, b, sizes)}
        for name, block_m in HEIGHTS.items():
            contenders[name] = partial(_bind, _config(device, block_m), block_m, b, sizes)
        error_of = partial(_error, reference.grouped_mm(a, b, sizes.cumsum(0)))
        outcome = compete(card, contenders, [a], error_of, shape.weights.tolerance)

        flops, times_us = 2 * rows * n * k, outcome.latency_us
        moved_bytes = 2 * (int(sizes.count_nonzero()) * n * k + rows * (n + k))
        padded = [
            {
                "block_m": block_m,
                "us": times_us[name],
                "padding_percent": 100 * int((-sizes % block_m).sum()) / rows,
                "useful_tflops": flops / times_us[name] / 1e6,
            }
            for name, block_m in HEIGHTS.items()
        ]
        shown = {
            "TFLOPS": flops / times_us[OURS] / 1e6,
            "chosen block_m": chosen.block_m,
            "match": match_of(found),
            "best padded": HEIGHTS[min(HEIGHTS, key=times_us.__getitem__)],
        }
        case = {"E": shape.experts, "T": tokens, "sizes": distribution}
        floor_us = roofline_us(device, flops, moved_bytes)
        details = {"padded": padded, "config": asdict(chosen)}
        report.add(Row(case, floor_us, outcome, shown, details))


def padding_table(report: Report) -> tuple[list[str], list[list[object]]]:
    lines = [[*r.case.values(), *one.values()] for r in report.rows for one in r.details["padded"]]
    return [*report.rows[0].case, "block_m", "us", "padding %", "useful TFLOPS"], lines


def _group_sizes(shape: Shape, tokens: int, distribution: str) -> Tensor:
    if distribution == "uniform":
        ids = Routing().draw(shape, tokens, 0, 0)
        return torch.from_numpy(np.bincount(ids.ravel(), minlength=shape.experts))
    rng = np.random.default_rng(0)
    shares = rng.exponential(size=shape.experts)
    return torch.from_numpy(rng.multinomial(tokens * shape.top_k, shares / shares.sum()))


def _config(device: Device, block_m: int) -> GemmConfig:
    """The same tile but for its height. Below 64 rows, Hopper's wide instruction needs the swap."""
    hopper = device.capability >= 90
    config = GemmConfig(block_m, 128, 64, 4, 4, tma=int(hopper), swap=int(hopper and block_m < 64))
    while config.stages > 1 and resources.smem_bytes(config, device) > device.smem_bytes:
        config = replace(config, stages=config.stages - 1)
    return config


def _bind(config: GemmConfig, multiple: int, b: Tensor, sizes: Tensor, a: Tensor) -> Call:
    """Pads each group with zero rows, outside the timing."""
    padding = -sizes % multiple
    ends = (sizes + padding).cumsum(0).int()
    real = torch.arange(len(a), device=a.device)
    real += (padding.cumsum(0) - padding).repeat_interleave(sizes)
    padded = a.new_zeros((int(ends[-1]), a.shape[1])).index_copy_(0, real, a)
    return lambda: (ops.grouped_mm(padded, b, ends, config=asdict(config)), real)


def _error(expected: Tensor, product: Product) -> float:
    out, real = product
    return reference.output_error(out[real], expected)
