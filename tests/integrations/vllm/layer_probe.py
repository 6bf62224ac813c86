"""Builds vLLM's real MoE layers with the plug-in loaded, runs them, and saves what happened.

    python layer_probe.py RESULT.json

It is a process of its own because importing vLLM, and the plug-in, change the process for good.
With no GPU our kernels run in Triton's interpreter, and the engine's do not run at all.
"""

import contextlib
import dataclasses
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import triton.language

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float16
TOKENS = (1, 37, 300) if GPU else (5,)
HIDDEN = 512 if GPU else 128
EXPERTS = 8

if not GPU:
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = lambda *_: None  # it would ask for a CPU build
    vllm.platforms._current_platform = CpuPlatform()

from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config  # noqa: E402
from vllm.distributed import init_distributed_environment, initialize_model_parallel  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers import fused_moe as moe  # noqa: E402
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts import triton_moe  # noqa: E402
from vllm.model_executor.layers.fused_moe.router import fused_topk_router  # noqa: E402
from vllm.model_executor.layers.quantization import fp8  # noqa: E402
from vllm.model_executor.model_loader import utils as loading  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402
from vllm.v1.worker.worker_base import WorkerBase  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

EP_RANK = {"use_ep": True, "ep_size": 4, "ep_rank": 1}
RUN = {
    "plain": {},
    "fp16": {"dtype": torch.float16},
    "tp_rank": {"ffn": 384, "ranks": {"tp_size": 2, "tp_rank": 1}},
    "ep_rank": {"ranks": EP_RANK},
    "gelu": {"activation": "gelu"},
    "clamped": {"swiglu_limit": 0.5},
    "weights_on_input": {"top_k": 1, "on_input": True},
    "fp8": {"block": [128, 128]},
    "fp8_refined": {"block": [128, 128], "ffn": 192},
    "fp8_ep_rank_clamped": {"block": [128, 128], "ranks": EP_RANK, "swiglu_limit": 0.5},
}
LEAVE = {
    "alpha": {"swiglu_alpha": 1.7},
    "clamped_gelu": {"activation": "gelu", "swiglu_limit": 7.0},
    "fp32": {"dtype": torch.float32},
    "lora": {"is_lora_enabled": True},
    "backend": {"moe_backend": "triton"},
    "dispatch": {"ranks": EP_RANK | {"dp_size": 4, "all2all_backend": "flashinfer_all2allv"}},
    "fp8_32": {"block": [128, 128], "ffn": 96},
    "own_layer": {"kind": type("ModelsOwn", (moe.RoutedExperts,), {})},
    "own_method": {"method": type("Int4Method", (moe.UnquantizedFusedMoEMethod,), {})},
}


def choose_as_on_hopper():
    """The engine's defaults there repack the weights, so a layer that kept one would be wrong."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as plain
    from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_oracle
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    def select_plain(moe_config):
        backends = oracle.UnquantizedMoeBackend
        auto = moe_config.moe_backend == "auto"
        backend = backends.FLASHINFER_CUTEDSL if auto else backends.TRITON
        return backend, oracle.backend_to_kernel_cls(backend)[0]

    def select_fp8(config, **_):
        backends = fp8_oracle.Fp8MoeBackend
        backend = backends.MARLIN if config.moe_backend == "auto" else backends.TRITON
        return backend, fp8_oracle.backend_to_kernel_cls(backend)[0]

    plain.select_unquantized_moe_backend, fp8.select_fp8_moe_backend = select_plain, select_fp8


class GivenMethod:
    """A quantisation config that gives each layer a method of this class."""

    online_quantization_config = None

    def __init__(self, kind):
        self.get_quant_method = lambda layer, prefix: kind(layer.moe_config)


def build(name, *, ffn=128, top_k=2, dtype=DTYPE, activation="silu", on_input=False, **fields):
    ranks = moe.FusedMoEParallelConfig.make_no_parallel()
    ranks = dataclasses.replace(ranks, **fields.pop("ranks", {}))
    kind, quantization = fields.pop("kind", moe.RoutedExperts), fields.pop("quantization", None)
    if "block" in fields:
        quantization = fp8.Fp8Config(weight_block_size=fields.pop("block"))
    if "method" in fields:
        quantization = GivenMethod(fields.pop("method"))
    with DEVICE:
        manager = ExpertMapManager(max(TOKENS), top_k, EXPERTS, 0, None, ranks, "linear", False)
        config = moe.FusedMoEConfig(
            num_experts=EXPERTS,
            experts_per_token=top_k,
            hidden_dim=HIDDEN,
            intermediate_size=ffn,
            num_local_experts=manager.local_num_experts,
            num_logical_experts=EXPERTS,
            activation=moe.MoEActivation(activation),
            device=DEVICE,
            routing_method=moe.RoutingMethodType.Default,
            moe_parallel_config=ranks,
            in_dtype=dtype,
            max_num_tokens=max(TOKENS),
            **fields,
        )
        options = {name: value for name, value in fields.items() if name.startswith("swiglu")}
        options["apply_router_weight_on_input"] = on_input
        return kind(name, dtype, config, quantization, manager, **options)


def load(layer):
    """Seed the weights and let the engine process them. Gives them in fp32, as they were loaded."""
    torch.manual_seed(0)
    exact = []
    for name in ("w13_weight", "w2_weight"):
        weight = getattr(layer, name)
        scales = getattr(layer, f"{name}_scale_inv", None)
        spread = weight.shape[2] ** -0.5
        weight.copy_(torch.randn(weight.shape) * (spread if scales is None else 1))
        values = weight.float()
        if scales is not None:
            scales.copy_((torch.rand(scales.shape) + 0.5) * spread)
            side = weight.shape[2] // scales.shape[2]
            values = values * scales.repeat_interleave(side, 1).repeat_interleave(side, 2)
        exact.append(values.cpu())
    layer.quant_method.process_weights_after_loading(layer)
    return exact


def draw_call(layer, tokens):
    torch.manual_seed(tokens)
    weights, ids = torch.rand(tokens, EXPERTS).topk(layer.top_k)
    ids[0, 0] = 2  # which the EP rank holds
    ids[3::4] = -1  # padding
    return torch.randn(tokens, HIDDEN).to(layer.params_dtype), weights, ids.int()


def reference(layer, exact, hidden, weights, ids):
    limit, result = layer.swiglu_limit or torch.inf, torch.zeros(hidden.shape)
    function = getattr(torch.nn.functional, layer.activation.value)
    first = layer.moe_config.ep_rank * layer.local_num_experts
    for expert, (w_up, w_down) in enumerate(zip(*exact, strict=True), first):
        weight = (weights * (ids == expert)).sum(1, keepdim=True)
        before, after = (weight, 1) if layer.apply_router_weight_on_input else (1, weight)
        gate, up = (hidden.float() * before @ w_up.T).chunk(2, 1)
        result += function(gate.clamp(max=limit)) * up.clamp(-limit, limit) @ w_down.T * after
    return result


def run(layer, call):
    return layer.forward_modular(*(tensor.to(DEVICE) for tensor in call))


def error(found, expected):
    return float((found.cpu().float() - expected.cpu().float()).norm() / expected.float().norm())


def run_with_our_kernels(layer, fields):
    from moetune.kernels import layer as kernels

    before = layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()
    exact, written, ours = load(layer), [], kernels.fused_experts
    calls = [draw_call(layer, tokens) for tokens in TOKENS]

    def spy(*args, **options):
        written.append(ours(*args, **options))
        return written[-1]

    with mock.patch.object(kernels, "fused_experts", spy):
        results = [run(layer, call) for call in calls]
    facts = {
        "experts": type(layer.quant_method.moe_kernel.fused_experts).__name__,
        "method": type(layer.quant_method).__name__,
        "weights_in_place": before == (layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()),
        "output_in_place": [r.data_ptr() for r in results] == [w.data_ptr() for w in written],
        "errors": [
            error(result, reference(layer, exact, *call))
            for result, call in zip(results, calls, strict=True)
        ],
    }
    if GPU:
        theirs = build("theirs", **fields, moe_backend="triton")
        load(theirs)
        # What the engine gives for a padding token is never read.
        real = [(ids >= 0).all(1) for _, _, ids in calls]
        facts["errors_to_engine"] = [
            error(result.cpu()[rows], run(theirs, [part[rows] for part in call]))
            for result, call, rows in zip(results, calls, real, strict=True)
        ]
    return facts


def largest_warmed_batch():
    """Of one of four data-parallel ranks, which all gather each other's tokens."""
    from moetune.integrations.vllm import experts

    layer, counts = build("gathered", ranks=EP_RANK | {"dp_size": 4}), []
    quantization = layer.quant_method.get_fused_moe_quant_config(layer)
    ours = layer.quant_method.experts_cls(layer.moe_config, quantization)
    hidden, weights, ids = (tensor.to(DEVICE) for tensor in draw_call(layer, 1))
    unused = dict.fromkeys(["a1q_scale", "a2_scale", "workspace13", "workspace2"])
    with mock.patch.object(experts, "warm_up_like", lambda tokens, *_, **__: counts.append(tokens)):
        for _ in range(2):
            ours.apply(
                torch.empty_like(hidden),
                hidden,
                layer.w13_weight.zero_(),
                layer.w2_weight.zero_(),
                weights,
                ids,
                layer.activation,
                EXPERTS,
                layer.expert_map,
                **unused,
                expert_tokens_meta=None,
                apply_router_weight_on_input=False,
            )
    return {"warmed": [[min(tokens), max(tokens)] for tokens in counts], "own": max(TOKENS)}


def run_after_a_change():
    layer = build("changed")
    load(layer)
    layer.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
    run(layer, draw_call(layer, 1))


def record_ids(runner):
    runner.router.set_capture_fn(lambda ids: None)


def replay_ids(runner):
    runner.router._routing_replay_out = torch.empty(64, 2, dtype=torch.int16, device=DEVICE)


def balance_load(runner):
    """EPLB, with each expert in its own place."""
    runner.router.eplb_state = mock.Mock()
    runner.router._apply_eplb_mapping = lambda ids: ids


def score_by_sigmoid(runner):
    runner.router.scoring_func = "sigmoid"


ROUTED = {
    "plain": {},
    "ep_rank": {"ranks": EP_RANK},
    "fp8": {"block": [128, 128]},
    "tiled": {"direct": False},
    "many_tokens": {"tokens": 17, "direct": False},
    "weights_on_input": {"top_k": 1, "on_input": True},
    "captured": {"change": record_ids},
    "replayed": {"change": replay_ids},
    "eplb": {"change": balance_load},
    "sigmoid": {"change": score_by_sigmoid},
}


def top_k_in_torch(hidden_states, gating_output, topk, renormalize, scoring_func, **_):
    logits = gating_output.float()
    weights, ids = (logits.softmax(1) if scoring_func == "softmax" else logits.sigmoid()).topk(topk)
    return weights / weights.sum(1, keepdim=True), ids.int(), None


def run_from_logits(name, tokens=3, direct=True, change=None, **fields):
    """Through vLLM's runner and router, with the last token marked as padding."""
    from moetune.runtime import active
    from tests.kernels.cases import layer_config

    layer = build(f"routed.{name}", **fields)
    exact, router = load(layer), fused_topk_router.FusedTopKRouter(layer.top_k, EXPERTS)
    runner = moe.MoERunner(layer.layer_name, layer.moe_config, router, layer)
    if change:
        change(runner)
    hidden = draw_call(layer, tokens)[0]
    logits = (torch.rand(tokens, EXPERTS).argsort() / 4).to(DTYPE)  # no two are equal
    logits[0, 2] = 2  # which the EP rank holds
    config = layer_config("direct" if direct else "pointer")
    engines_top_k = fused_topk_router.fused_topk if GPU else top_k_in_torch
    padding = torch.arange(tokens, device=DEVICE) == tokens - 1
    with (
        mock.patch.object(fused_topk_router, "fused_topk", wraps=engines_top_k) as top_k,
        mock.patch.object(active.Active, "config_for", lambda *_: config),
        set_forward_context(None, get_current_vllm_config(), is_padding=padding),
    ):
        result = runner._forward_impl(hidden.to(DEVICE), logits.to(DEVICE), None)
    *routes, _ = top_k_in_torch(hidden, logits, layer.top_k, True, router.scoring_func)
    return {
        "engine_routed": top_k.call_count,
        "error": error(result[:-1], reference(layer, exact, hidden, *routes)[:-1]),
        "skipped_padding": bool(result[-1].eq(0).all()),
    }


def run_batch_invariant():
    """Each token alone has the direct config, and the batch a tiled one."""
    from moetune.runtime import active
    from tests.kernels.cases import layer_config

    def config_for(_, w_down, routes, *__):
        return layer_config("direct" if routes[0] == 1 else "pointer")

    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        facts, layer = run_from_logits("invariant"), build("invariant")
        load(layer)
        call = draw_call(layer, 5)
        with mock.patch.object(active.Active, "config_for", config_for):
            alone = [run(layer, [part[token : token + 1] for part in call]) for token in range(5)]
            facts["same_bits"] = torch.equal(torch.cat(alone), run(layer, call))
    return facts | {"experts": layer.quant_method.experts_cls.__name__}


def probe_kernels():
    layers, facts = torch.nn.ModuleDict(), {}

    def take(name):
        layers[name] = build(name, **RUN[name])
        return run_with_our_kernels(layers[name], RUN[name])

    def leave(name):
        layers[name] = build(name, **LEAVE[name])
        return {"experts": layers[name].quant_method.experts_cls.__name__}

    facts |= {name: attempt(take, name) for name in RUN}
    facts |= {name: attempt(leave, name) for name in LEAVE}
    facts |= {"gathered": attempt(largest_warmed_batch), "changed": attempt(run_after_a_change)}
    facts["routed"] = {name: attempt(run_from_logits, name, **ROUTED[name]) for name in ROUTED}
    facts["invariant"] = attempt(run_batch_invariant)
    return layers, facts


class RowChosenError(Exception):
    """Stops a call of the engine's kernel where it would need a GPU."""


def rows_used(layer, token_counts):
    """The row with which the engine's kernel sorts each batch."""
    rows, sort = [], triton_moe._prepare_expert_assignment

    def spy(topk_ids, config, *args, **kwargs):
        rows.append(config)
        if not GPU:
            raise RowChosenError
        return sort(topk_ids, config, *args, **kwargs)

    with mock.patch.object(triton_moe, "_prepare_expert_assignment", spy):
        for tokens in token_counts:
            hidden, weights, ids = draw_call(layer, tokens)
            with contextlib.suppress(RowChosenError):
                run(layer, (hidden, weights, ids.abs()))
    return rows


# vLLM's own description of each format: the function that builds it, and that one's options.
NO_INPUT_SCALES = {"a1_scale": None, "a2_scale": None}
QUANTIZED = {
    "fp8_block": ("fp8_w8a8", {"block_shape": [128, 128]}),
    "fp8_channel": ("fp8_w8a8", {"per_act_token_quant": True}),
    "fp8_tensor": ("fp8_w8a8", {}),
    "int8_channel": ("int8_w8a8", NO_INPUT_SCALES | {"per_act_token_quant": True}),
    "int8_channel_a16": ("int8_w8a16", {}),
    "int8_g64": ("int8_w8a16", {"block_shape": [0, 64]}),
    "int4_g32": ("int4_w4a16", {"block_shape": [0, 32]}),
    "int4_g128": ("int4_w4a16", {"block_shape": [0, 128]}),
    "int4_g16": ("int4_w4a16", {"block_shape": [0, 16]}),
    "int8_tensor": ("int8_w8a8", NO_INPUT_SCALES),
}


def row_in_format(name):
    """What the engine's lookup answers at 16 tokens. No kernel runs, so the weights are unset."""
    scheme, options = QUANTIZED[name]
    layer, scale = build(f"quantized.{name}", moe_backend="triton"), torch.ones(EXPERTS)
    quantization = getattr(moe.config, f"{scheme}_moe_quant_config")(scale, scale, **options)
    kind = triton_moe.TritonWNA16Experts if "_g" in name else triton_moe.TritonExperts
    packed = 2 if scheme == "int4_w4a16" else 1
    w_up, w_down = (w[..., : w.shape[2] // packed] for w in (layer.w13_weight, layer.w2_weight))
    hidden, weights, ids = (tensor.to(DEVICE) for tensor in draw_call(layer, 16))
    look_up = triton_moe.try_get_optimal_moe_config

    def spy(*args, **kwargs):
        raise RowChosenError(look_up(*args, **kwargs))

    try:
        with mock.patch.object(triton_moe, "try_get_optimal_moe_config", spy):
            call = hidden, hidden, w_up, w_down, weights, ids, layer.activation, EXPERTS
            kind(layer.moe_config, quantization).apply(*call, *[None] * 6, False)
    except RowChosenError as chosen:
        return {"row": chosen.args[0]}


def probe_tables():
    layers = torch.nn.ModuleDict()

    def look_up(name, **fields):
        layers[name] = build(name, moe_backend="triton", **fields)
        load(layers[name])
        return {"rows": rows_used(layers[name], (16, 20, 300))}

    def other_kernel():
        layers["other"] = layer = build("other", moe_backend="triton")
        layer.quant_method.experts_cls = type("OtherExperts", (triton_moe.TritonExperts,), {})
        load(layer)
        return {"rows": rows_used(layer, (16,))}

    return layers, {
        "plain": attempt(look_up, "plain"),
        "other_top_k": attempt(look_up, "other_top_k", top_k=4),
        "other_activation": attempt(look_up, "other_activation", activation="gelu"),
        "ep_rank": attempt(look_up, "ep_rank", ranks=EP_RANK),
        "other": attempt(other_kernel),
        "formats": {name: attempt(row_in_format, name) for name in QUANTIZED},
    }


def attempt(probe, *args, **kwargs):
    try:
        return probe(*args, **kwargs)
    except Exception:
        return {"failure": traceback.format_exc()}


def main(result, probe):
    if not GPU:
        choose_as_on_hopper()
        triton_moe.tl = triton.language  # vLLM has put an empty stand-in there
    load_general_plugins()
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    config = VllmConfig()
    WorkerBase(config, 0, 0, "")  # which is when the plug-in attaches
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(1, 0, f"file://{result}.group", 0, "nccl" if GPU else "gloo")
        initialize_model_parallel()
        init_workspace_manager(DEVICE)
        logging.getLogger("vllm").addHandler(handler)
        with set_forward_context(None, config):
            layers, facts = probe()
        loading.finalize_model_weights(layers)
    facts["log"] = [line for line in lines if line.startswith("moetune")]
    result.write_text(json.dumps(facts))


if __name__ == "__main__":
    mode = os.environ["MOETUNE_PLUGIN"]
    main(Path(sys.argv[1]), probe_kernels if mode == "kernels" else probe_tables)
