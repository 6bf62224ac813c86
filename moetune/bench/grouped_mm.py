"""`bench grouped-mm`: the bare grouped GEMM beside torch, Inductor and DeepGEMM."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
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
from moetune.bench.report import Report, Row, roofline_us
from moetune.kernels import reference, rules
from moetune.runtime import ops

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
) -> None:
    card, device = report.card, report.card.device
    peers = report.import_peers(PEERS, wanted)
    binders: dict[str, Callable[[Operands], Call]] = {
        OURS: lambda operands: partial(ops.grouped_mm, *operands),
        "torch": lambda operands: partial(torch_peers.grouped_mm, *operands),
        "deepgemm": _deepgemm,
        "inductor": _inductor,
    }
    contenders = {name: binders[name] for name in (OURS, *peers)}
    normal, tolerance = seeded_normal(card, dtype), reference.tolerance(dtype)
    for layout in layouts:
        for groups, m, n, k in cases:
            flops, moved_bytes = 2 * groups * m * n * k, 2 * groups * (m * k + n * k + m * n)
            offs = torch.arange(1, groups + 1, dtype=torch.int32, device=card.place) * m
            inputs = []
            for _ in range(calls_per_graph(device, moved_bytes)):
                b = normal(groups, n, k).mT if layout == "GNK" else normal(groups, k, n)
                inputs.append(Operands(normal(groups * m, k), b.mul_(k**-0.5), offs))
            error_of = partial(reference.output_error, expected=reference.grouped_mm(*inputs[-1]))
            outcome = compete(card, contenders, inputs, error_of, tolerance)
            case = {"G": groups, "M": m, "N": n, "K": k, "B": layout}
            shown = {"TFLOPS": flops / outcome.latency_us[OURS] / 1e6}
            details = {"config": asdict(rules.default_gemm(device, groups, groups * m, n, k))}
            report.add(Row(case, roofline_us(device, flops, moved_bytes), outcome, shown, details))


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
