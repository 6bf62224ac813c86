"""`bench grouped-mm`: the bare grouped GEMM beside torch, Inductor and DeepGEMM."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module, util
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.bench import torch_peers
from moetune.bench.contest import (
    OURS,
    Call,
    UnsupportedError,
    calls_per_graph,
    compete,
    seeded_normal,
)
from moetune.bench.layer import match_of
from moetune.bench.report import Report, Row, roofline_us
from moetune.kernels.grouped_mm import config_as_run
from moetune.ops import reference
from moetune.runtime import ops
from moetune.runtime.resolver import Resolver
from moetune.spec import Config, GemmShape
from moetune.targets.native.grouped_mm_rules import flat_gemm, parse_gemm_config
from moetune.weights import weight_format

PEERS = {
    "torch": "torch",
    "deepgemm": "deep_gemm" if util.find_spec("deep_gemm") else "vllm.third_party.deep_gemm",
    "inductor": "torch._inductor",
}


class Operands(NamedTuple):
    a: Tensor  # [G * M, K]
    b: Tensor  # [G, K, N]
    offs: Tensor


def run(
    report: Report,
    cases: Sequence[tuple[int, int, int, int]],
    layouts: Sequence[str],
    wanted: Sequence[str] | None,
    dtype: str,
    location: str | None = None,
) -> None:
    """`location` is where our configs come from, as for `configure`."""
    card, device = report.card, report.card.device
    resolver = Resolver.read_once(location, device, "uniform")
    peers = report.import_peers(PEERS, wanted)
    binders: dict[str, Callable[[Operands], Call]] = {
        "torch": lambda operands: partial(torch_peers.grouped_mm, *operands),
        "deepgemm": _deepgemm,
        "inductor": _inductor,
    }
    normal, tolerance = seeded_normal(card, dtype), weight_format(dtype).tolerance
    for layout in layouts:
        for groups, m, n, k in cases:
            flops, moved_bytes = 2 * groups * m * n * k, 2 * groups * (m * k + n * k + m * n)
            offs = torch.arange(1, groups + 1, dtype=torch.int32, device=card.place) * m
            inputs = []
            for _ in range(calls_per_graph(device, moved_bytes)):
                b = normal(groups, n, k).mT if layout == "GNK" else normal(groups, k, n)
                inputs.append(Operands(normal(groups * m, k), b.mul_(k**-0.5), offs))
            error_of = partial(reference.output_error, expected=reference.grouped_mm(*inputs[-1]))
            found = resolver.resolve(device, GemmShape.of(groups, n, k, dtype, layout), groups * m)
            contenders: dict[str, Callable[[Operands], Call]] = {OURS: partial(_ours, found.config)}
            contenders |= {name: binders[name] for name in peers}
            outcome = compete(card, contenders, inputs, error_of, tolerance)
            case = {"G": groups, "M": m, "N": n, "K": k, "B": layout}
            shown = {"TFLOPS": flops / outcome.latency_us[OURS] / 1e6, "match": match_of(found)}
            ran = _as_run(found.config, inputs[-1])
            details = {"config": dict(ran), "resolved": dict(found.config), "source": found.source}
            report.add(Row(case, roofline_us(device, flops, moved_bytes), outcome, shown, details))


def _ours(config: Config, operands: Operands) -> Call:
    return partial(ops.grouped_mm, *operands, config=config)


def _as_run(config: Config, operands: Operands) -> Config:
    """The config, or the one that stands in where its kernel cannot serve these tensors."""
    return flat_gemm(config_as_run(parse_gemm_config(config), operands.a, operands.b.mT))


def _inductor(operands: Operands) -> Call:
    # Past eight shapes of one function, torch.compile would fall back to eager.
    limit = torch._dynamo.config.patch(recompile_limit=256)
    compiled = torch.compile(
        _bare_grouped_mm, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True
    )
    return partial(limit(compiled), *operands)


def _bare_grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offs)


def _deepgemm(operands: Operands) -> Call:
    deep_gemm = import_module(PEERS["deepgemm"])
    a, b, _ = operands
    rows = len(a) // len(b)
    if rows % (alignment := deep_gemm.get_mk_alignment_for_contiguous_layout()):
        raise UnsupportedError(f"its groups must be multiples of {alignment} rows")
    groups = torch.arange(len(a), dtype=torch.int32, device=a.device) // rows
    if b.is_contiguous():
        multiply = deep_gemm.m_grouped_bf16_gemm_nn_contiguous
    else:
        multiply, b = deep_gemm.m_grouped_bf16_gemm_nt_contiguous, b.mT

    def call() -> Tensor:
        out = a.new_empty((len(a), operands.b.shape[2]))
        multiply(a, b, out, groups)
        return out

    return call
