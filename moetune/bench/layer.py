"""`bench layer`: the whole expert layer, routing given, beside its peers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib import import_module
from statistics import fmean
from typing import Any

from moetune.bench import gpt_oss, quantized_peers, torch_peers
from moetune.bench.contest import OURS, Call, UnsupportedError, compete, require_plain_swiglu
from moetune.bench.report import Report, Row
from moetune.ops import LayerInputs, get_op, reference
from moetune.runtime.resolver import Resolution, Resolver
from moetune.spec import Config, Origin, Shape
from moetune.table.query import Query
from moetune.targets import NATIVE, get_target
from moetune.targets.native import binding as native
from moetune.targets.native.invariance import LayerSizes, invariant_config
from moetune.tuner.routing import Routing
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.workload import Workload, Workloads
from moetune.weights import MXFP4

UNORDERED = f"{OURS}-unordered"
USUAL = f"{OURS}-usual"  # runs where ours is the batch-invariant layer
VLLM = "moetune.bench.vllm_peers"
PEERS = {
    "vllm": VLLM,
    "vllm-serving": VLLM,
    "vllm-tuned": VLLM,
    "torch": "torch",
    "flashinfer": "moetune.bench.flashinfer_peer",
    "tileops": "tileops.moe",
    **dict.fromkeys(quantized_peers.BACKENDS, quantized_peers.MODULE),
}
INVARIANT_PEERS = {"vllm-invariant": VLLM}


def run(
    report: Report,
    layers: Sequence[tuple[Shape, Routing]],
    tokens: Sequence[int],
    location: str | None,
    wanted: Sequence[str] | None,
    unordered: bool = False,
    as_gpt_oss: bool = False,
    batch_invariant: bool = False,
) -> None:
    """`location` is where our configs and vLLM's tuned rows come from, as for `configure`.

    With `unordered`, the layer that need not repeat bit for bit runs too, as one more contender.
    With `as_gpt_oss`, MXFP4 layers have that model's biases and gate, and routing is timed too.
    With `batch_invariant`, ours is that layer, and the only peer is vLLM with its own switch on.
    """
    card, device = report.card, report.card.device
    for shape, _ in layers:
        get_target(NATIVE).check_shape(shape)
    profiles = {routing.name for _, routing in layers}
    resolvers = {name: Resolver.read_once(location, device, name) for name in profiles}
    peers = report.import_peers(INVARIANT_PEERS if batch_invariant else PEERS, wanted)
    names = [OURS, *[UNORDERED] * unordered, *[USUAL] * batch_invariant, *peers]
    with ExitStack() as settings:
        if batch_invariant and peers:
            settings.enter_context(import_module(VLLM).batch_invariance())
        for shape, routing in layers:
            resolver = resolvers[routing.name]
            workloads = Workloads(shape, routing, 0, device, card.place)
            repacked = quantized_peers.QuantizedPeers(shape)
            for count in tokens:
                work = workloads[count]
                if as_gpt_oss and shape.weights is MXFP4:
                    work = gpt_oss.workload_like(shape, work)
                case = _Case(card, shape, routing.name, work, resolver, repacked, batch_invariant)
                report.add(case.measure(names))
            del workloads, repacked, work, case  # before the next layer's weights are drawn


@dataclass
class _Case:
    """One row: a layer at one token count, and how each contender binds a call of it."""

    card: Card
    shape: Shape
    routing: str
    work: Workload
    resolver: Resolver
    repacked: quantized_peers.QuantizedPeers
    batch_invariant: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    def measure(self, names: Sequence[str]) -> Row:
        shape, work = self.shape, self.work
        found = self._resolve(shape)
        self.details |= {"config": dict(found.config), "source": found.source}
        contenders: dict[str, Callable[[LayerInputs], Call]] = {
            OURS: partial(
                self._invariant if self.batch_invariant else self._ours, config=found.config
            ),
            USUAL: partial(self._ours, config=found.config),
            UNORDERED: self._unordered,
            "vllm": lambda inputs: import_module(VLLM).experts_function(shape, inputs),
            "vllm-serving": self._vllm_serving,
            "vllm-invariant": self._vllm_serving,
            "vllm-tuned": self._vllm_tuned,
            "torch": lambda inputs: partial(torch_peers.layer, shape, inputs),
            "flashinfer": lambda inputs: self._flashinfer.bind(inputs),
            "tileops": self._tileops,
            **{name: partial(self.repacked.bind, name) for name in quantized_peers.BACKENDS},
        }
        outcome = compete(
            self.card,
            {name: contenders[name] for name in names},
            work.calls,
            partial(reference.output_error, expected=work.expected),
            shape.weights.tolerance,
        )
        case = case_of(shape, len(work.expected))
        case |= {"ep": shape.ep_size, "routing": self.routing}
        if isinstance(work.calls[-1], gpt_oss.GptOssInputs):
            case["activation"] = gpt_oss.ACTIVATION
            self.details |= {"biases": True, "top_k_timed": True}
        if self.repacked.kernels:
            self.details["vllm_kernels"] = dict(self.repacked.kernels)
        shown = _rates(shape, work, outcome.latency_us[OURS]) | {"match": match_of(found)}
        if shape.weights.scaled:
            shown |= {f"{name} error": f"{e:#.3g}" for name, e in outcome.error.items()}
        return Row(case, work.floor_us, outcome, shown, self.details)

    def _resolve(self, shape: Shape) -> Resolution:
        return self.resolver.resolve(self.card.device, shape, len(self.work.expected))

    def _ours(self, inputs: LayerInputs, config: Config) -> Call:
        if isinstance(inputs, gpt_oss.GptOssInputs):
            return gpt_oss.bind(self.shape, inputs, config)
        return native.bind(self.shape, inputs, config)

    def _invariant(self, inputs: LayerInputs, config: Config) -> Call:
        shape, routes = self.shape, inputs.topk_ids.numel()
        sizes = LayerSizes(shape.experts, shape.hidden, shape.ffn, shape.gated)
        config = invariant_config(config, self.card.device, shape.weights, sizes, routes)
        self.details["invariant_config"] = dict(config)
        return partial(native.bind(shape, inputs, config), batch_invariant=True)

    def _vllm_serving(self, inputs: LayerInputs) -> Call:
        call: Call = import_module(VLLM).experts_class(self.shape, None, inputs)
        return call

    def _unordered(self, inputs: LayerInputs) -> Call:
        config = self._resolve(self.shape.in_variant(self.shape.ep_size, unordered=True)).config
        self.details["unordered_config"] = dict(config)
        return self._ours(inputs, config)

    def _vllm_tuned(self, inputs: LayerInputs) -> Call:
        device = self.card.device
        table = self.resolver.open(device).table
        for profile in (self.routing, "uniform"):
            query = Query.of(device.name, self.shape, len(inputs.hidden), "vllm", profile)
            answer = table.lookup(query, device=device)
            entry = answer.entry
            if answer.match == "exact" and entry and entry.origin is not Origin.IMPORTED:
                call: Call = import_module(VLLM).experts_class(self.shape, answer.config, inputs)
                return call
        raise UnsupportedError("no row is stored; run moetune tune --target vllm")

    @cached_property
    def _flashinfer(self) -> Any:
        layer = import_module(PEERS["flashinfer"]).Layer(self.card, self.shape, self.work.calls)
        self.details["flashinfer_tactic"] = layer.tactic
        return layer

    def _tileops(self, x: LayerInputs) -> Call:
        require_plain_swiglu(self.shape)
        return partial(_tileops_op(), x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids)


@cache
def _tileops_op() -> Any:
    """With its default configs. One op takes any sizes, and holds the kernels that it compiled."""
    return import_module(PEERS["tileops"]).FusedMoEExpertsFwdOp()


def case_of(shape: Shape, tokens: int) -> dict[str, object]:
    sizes = {"E": shape.experts, "top_k": shape.top_k, "H": shape.hidden, "F": shape.ffn}
    return sizes | {"T": tokens, "dtype": shape.dtype, "activation": shape.activation}


def match_of(found: Resolution) -> str:
    return found.match + (", stale" if found.stale else "")


def _rates(shape: Shape, work: Workload, latency_us: float) -> dict[str, object]:
    """Ours, counting useful work only: live routes, and each byte once."""
    live = [ids[ids >= 0] for ids in (call.local_ids() for call in work.calls)]
    route_flops = get_op(shape.op).flops(shape.in_variant(), 1) / shape.top_k
    flops = route_flops * fmean(len(ids) for ids in live)
    moved = get_op(shape.op).moved_bytes(
        shape, len(work.expected), fmean(len(set(ids.tolist())) for ids in live)
    )
    return {"TFLOPS": flops / latency_us / 1e6, "GB/s": moved / latency_us / 1e3}
