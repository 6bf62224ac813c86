"""`bench breakdown`: where the time of the staged and of the fused layer goes.

A stage's time is what it adds to a graph of the stages before it. Timed alone, a stage would find
its input out of the cache, and could not overlap the end of the kernel before it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from statistics import median
from typing import NamedTuple

from torch import Tensor

from moetune.bench.contest import OURS, Call, capture, compete, time_in_turns
from moetune.bench.layer import VLLM, case_of, match_of
from moetune.bench.report import Report, Row
from moetune.errors import InputError
from moetune.kernels import grouped_mm, layer
from moetune.kernels.plan import Step
from moetune.ops import LayerInputs, reference
from moetune.runtime import active, ops
from moetune.runtime.resolver import Resolver
from moetune.spec import Config, Shape
from moetune.targets.native.grouped_mm_rules import parse_gemm_config
from moetune.tuner.routing import Routing
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.workload import Workloads

STAGES = ("FusedTopK", "Permute", "Sched", "GEMM up", "SiluAndMul", "GEMM down", "Unpermute")
_FUSED_STAGES = ("FusedTopK", "Sched", "GEMM up", "GEMM down", "Unpermute")
STAGED = f"{OURS}-staged"
PEERS = {"vllm": VLLM}
_STAGE_OF = {
    Step.SORT: "Sched",
    Step.UP: "GEMM up",
    Step.UP_DIRECT: "GEMM up",
    Step.DOWN: "GEMM down",
    Step.DOWN_DIRECT: "GEMM down",
    Step.DOWN_SCATTER: "GEMM down",
    Step.MERGED: "GEMM down",
    Step.COMBINE: "Unpermute",
}

Mark = Callable[[str], None]  # called when a stage has been launched


class Routed(NamedTuple):
    shape: Shape
    inputs: LayerInputs
    gating: Tensor
    config: Config


Pipeline = Callable[[Routed, Mark], Tensor]


def run(
    report: Report,
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    location: str | None,
    wanted: Sequence[str] | None,
) -> None:
    card, device = report.card, report.card.device
    if any(shape.weights.scaled or shape.activation != "silu" for shape in shapes):
        raise InputError("the staged layer has only bf16 and fp16 experts with the silu activation")
    resolver = Resolver.read_once(location, device)
    peers = report.import_peers(PEERS, wanted)
    pipelines: dict[str, Pipeline] = {OURS: _fused, STAGED: _staged}
    contenders = {name: partial(_bind, pipeline) for name, pipeline in pipelines.items()}
    contenders |= {name: partial(_bind, _vllm) for name in peers}
    for shape in shapes:
        workloads = Workloads(shape, Routing(), 0, device, card.place)
        for count in tokens:
            work, found = workloads[count], resolver.resolve(device, shape, count)
            calls = [Routed(shape, call, _gating(shape, call), found.config) for call in work.calls]
            error_of = partial(reference.output_error, expected=work.expected)
            outcome = compete(card, contenders, calls, error_of, shape.weights.tolerance)
            # One kernel's time cannot be split between two stages.
            apart = [call._replace(config=call.config | {"down_merged": 0}) for call in calls]
            stages = {
                OURS: _stages(card, _fused, _FUSED_STAGES, apart),
                STAGED: _stages(card, _staged, STAGES, calls),
            }
            shown, details = {"match": match_of(found)}, {"stages": stages}
            report.add(Row(case_of(shape, count), work.floor_us, outcome, shown, details))
        del workloads, work, calls


def stage_table(report: Report) -> tuple[list[str], list[list[object]]]:
    lines = []
    for row in report.rows:
        for name, stages in row.details["stages"].items():
            cells = {s: f"{t['us']:.1f} us {t['percent']:.0f}%" for s, t in stages.items()}
            kind = "staged" if name == STAGED else "fused"
            lines.append([*(row.case[size] for size in "EHFT"), kind, *map(cells.get, STAGES)])
    return [*"EHFT", "layer", *STAGES], lines


def _gating(shape: Shape, inputs: LayerInputs) -> Tensor:
    """Logits from which softmax and top-k give back the workload's routing."""
    logits = inputs.topk_weights.new_full((len(inputs.hidden), shape.experts), -60.0)
    return logits.scatter_(1, inputs.topk_ids.long(), inputs.topk_weights.log())


def _bind(pipeline: Pipeline, routed: Routed) -> Call:
    return partial(pipeline, routed, lambda stage: None)


def _fused(routed: Routed, mark: Mark) -> Tensor:
    shape, inputs, gating, config = routed
    routing = ops.fused_topk(gating, shape.top_k, renormalize=True)
    mark("FusedTopK")
    return layer.fused_experts(
        inputs.hidden,
        inputs.w_up,
        inputs.w_down,
        *routing,
        config,
        after_step=lambda step: mark(_STAGE_OF[step]),
    )


def _staged(routed: Routed, mark: Mark) -> Tensor:
    shape, inputs, gating, _ = routed
    weights, ids = ops.fused_topk(gating, shape.top_k, renormalize=True)
    mark("FusedTopK")
    rows, _, _, offsets, position = ops.permute(inputs.hidden, ids, shape.experts)
    mark("Permute")
    rows = _grouped_mm(rows, inputs.w_up.mT, offsets[1:], mark)
    mark("GEMM up")
    rows = ops.silu_and_mul(rows)
    mark("SiluAndMul")
    rows = _grouped_mm(rows, inputs.w_down.mT, offsets[1:], mark)
    mark("GEMM down")
    out = ops.unpermute(rows, position, weights)
    mark("Unpermute")
    return out


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, mark: Mark) -> Tensor:
    config = parse_gemm_config(active.current().gemm_config_for(b, len(a)))
    return grouped_mm.grouped_mm(a, b, ends, config, partial(mark, "Sched"))


def _vllm(routed: Routed, mark: Mark) -> Tensor:
    out: Tensor = import_module(VLLM).routed_layer(routed.shape, routed.inputs, routed.gating)
    return out


class _EnoughError(Exception):
    pass


def _run_prefix(pipeline: Pipeline, routed: Routed, length: int) -> None:
    left = iter(range(length - 1))

    def mark(stage: str) -> None:
        if next(left, None) is None:
            raise _EnoughError

    with suppress(_EnoughError):
        pipeline(routed, mark)


def _stages(
    card: Card, pipeline: Pipeline, stages: Sequence[str], calls: Sequence[Routed]
) -> dict[str, dict[str, float]]:
    marks: list[str] = []
    pipeline(calls[-1], marks.append)
    graphs = [
        capture(card, [partial(_run_prefix, pipeline, call, length) for call in calls])
        for length in range(1, len(marks) + 1)
    ]
    samples_us = time_in_turns(card, graphs)
    times_us = dict.fromkeys(stages, 0.0)  # a stage that the plan does without takes no time
    earlier = [[0.0] * len(samples_us[0]), *samples_us]
    for stage, without, with_it in zip(marks, earlier, samples_us, strict=False):
        added_us = median(b - a for a, b in zip(without, with_it, strict=True))
        times_us[stage] += max(added_us, 0.0) / len(calls)
    total_us = sum(times_us.values())
    return {stage: {"us": us, "percent": 100 * us / total_us} for stage, us in times_us.items()}
