"""`bench layer`: the whole expert layer, routing given, beside its peers."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from statistics import fmean

import torch

from moetune.bench import torch_peers
from moetune.bench.contest import OURS, Call, UnsupportedError, compete
from moetune.bench.report import Report, Row
from moetune.ops import LayerInputs, get_op, reference
from moetune.runtime.resolver import Resolution, Resolver
from moetune.spec import Device, Origin, Shape, UnorderedShape
from moetune.table.query import Query
from moetune.targets import NATIVE, get_target
from moetune.targets.native import binding as native
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workload, Workloads

UNORDERED = f"{OURS}-unordered"
VLLM = "moetune.bench.vllm_peers"
PEERS = {
    "vllm": VLLM,
    "vllm-serving": VLLM,
    "vllm-tuned": VLLM,
    "torch": "torch",
    "flashinfer": "flashinfer.fused_moe",
}


def run(
    report: Report,
    layers: Sequence[tuple[Shape, Routing]],
    tokens: Sequence[int],
    location: str | None,
    wanted: Sequence[str] | None,
    unordered: bool = False,
) -> None:
    """`location` is where our configs and vLLM's tuned rows come from, as for `configure`.

    With `unordered`, the layer that need not repeat bit for bit runs too, as one more contender.
    """
    card, device = report.card, report.card.device
    for shape, _ in layers:
        get_target(NATIVE).check_shape(shape)
    profiles = {routing.name for _, routing in layers}
    resolvers = {name: Resolver.read_once(location, device, name) for name in profiles}
    peers = report.import_peers(PEERS, wanted)
    for shape, routing in layers:
        resolver = resolvers[routing.name]
        workloads = Workloads(shape, routing, 0, device, card.place)
        for count in tokens:
            work, found = workloads[count], resolver.resolve(device, shape, count)
            contenders: dict[str, Callable[[LayerInputs], Call]] = {
                OURS: partial(native.bind, shape, config=found.config),
                "vllm": partial(_vllm, shape),
                "vllm-serving": partial(_vllm_serving, shape),
                "vllm-tuned": partial(_vllm_tuned, shape, resolver, device, routing.name),
                "torch": partial(_torch, shape),
                "flashinfer": partial(_flashinfer, shape),
            }
            details = {"config": dict(found.config), "source": found.source}
            ours = [OURS]
            if unordered:
                config = resolver.resolve(device, UnorderedShape.like(shape), count).config
                contenders[UNORDERED] = partial(native.bind, shape, config=config)
                details["unordered_config"] = dict(config)
                ours.append(UNORDERED)
            outcome = compete(
                card,
                {name: contenders[name] for name in (*ours, *peers)},
                work.calls,
                partial(reference.output_error, expected=work.expected),
                shape.weights.tolerance,
            )
            case = case_of(shape, count) | {"routing": routing.name}
            shown = _rates(shape, work, outcome.latency_us[OURS]) | {"match": match_of(found)}
            if shape.dtype == "fp8_block":
                shown |= {f"{name} error": f"{e:.4f}" for name, e in outcome.error.items()}
            report.add(Row(case, work.floor_us, outcome, shown, details))
        del workloads, work  # before the next layer's weights are drawn


def case_of(shape: Shape, tokens: int) -> dict[str, object]:
    sizes = {"E": shape.experts, "top_k": shape.top_k, "H": shape.hidden, "F": shape.ffn}
    return sizes | {"T": tokens, "dtype": shape.dtype, "activation": shape.activation}


def match_of(found: Resolution) -> str:
    return found.match + (", stale" if found.stale else "")


def _rates(shape: Shape, work: Workload, latency_us: float) -> dict[str, object]:
    """Ours, counting useful work only: live routes, and each byte once."""
    live = [call.topk_ids[call.topk_ids >= 0] for call in work.calls]
    flops = get_op(shape.op).flops(shape, 1) * fmean(len(ids) for ids in live) / shape.top_k
    moved = get_op(shape.op).moved_bytes(
        shape, len(work.expected), fmean(len(set(ids.tolist())) for ids in live)
    )
    return {"TFLOPS": flops / latency_us / 1e6, "GB/s": moved / latency_us / 1e3}


def _vllm(shape: Shape, inputs: LayerInputs) -> Call:
    call: Call = import_module(VLLM).experts_function(shape, inputs)
    return call


def _vllm_serving(shape: Shape, inputs: LayerInputs) -> Call:
    call: Call = import_module(VLLM).experts_class(shape, None, inputs)
    return call


def _vllm_tuned(
    shape: Shape, resolver: Resolver, device: Device, routing: str, inputs: LayerInputs
) -> Call:
    table = resolver.open(device).table
    for profile in (routing, "uniform"):
        query = Query.of(device.name, shape, len(inputs.hidden), "vllm", profile)
        answer = table.lookup(query, device=device)
        if answer.match == "exact" and answer.entry and answer.entry.origin is not Origin.IMPORTED:
            call: Call = import_module(VLLM).experts_class(shape, answer.config, inputs)
            return call
    raise UnsupportedError("no row is stored; run moetune tune --target vllm")


def _torch(shape: Shape, inputs: LayerInputs) -> Call:
    return partial(torch_peers.layer, shape, inputs)


def _flashinfer(shape: Shape, inputs: LayerInputs) -> Call:
    if shape.activation != "silu" or shape.dtype == "fp8_block":
        raise UnsupportedError("it is set up for 16-bit SwiGLU experts")
    fused = import_module(PEERS["flashinfer"]).cutlass_fused_moe
    up_then_gate = torch.roll(inputs.w_up, shape.ffn, 1)  # its layout, made outside the timing
    output = torch.empty_like(inputs.hidden)

    def call() -> torch.Tensor:
        fused(
            input=inputs.hidden, token_selected_experts=inputs.topk_ids,
            token_final_scales=inputs.topk_weights, fc1_expert_weights=up_then_gate,
            fc2_expert_weights=inputs.w_down, output_dtype=output.dtype, quant_scales=[],
            output=output,
        )  # fmt: skip
        return output

    return call
