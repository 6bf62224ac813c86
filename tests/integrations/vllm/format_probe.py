"""As `layer_probe.py`, for checkpoints in each format, which vLLM's own weight loader reads.

python format_probe.py RESULT.json
"""

import copy
import importlib
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import layer_probe as probe  # isort: skip  # first, since it chooses vLLM's platform

import checkpoints
import torch
from layer_probe import DEVICE, DTYPE, EP_RANK, EXPERTS, GPU, HIDDEN, TOKENS
from torch.nn.functional import silu
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

QUANTIZATION = "vllm.model_executor.layers.quantization"
COMPRESSED = f"{QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
TP_RANK = {"tp_size": 2, "tp_rank": 1}


def compressed(packing, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"0": group}}


def int_config(group, bits=4, **more):
    scheme = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group}
    return compressed("pack-quantized", scheme | more)


CHANNEL = compressed(
    "float-quantized", FP8 | {"strategy": "channel"}, FP8 | {"strategy": "token", "dynamic": True}
)
TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
MXFP4, GPT_OSS_MXFP4 = {"quant_method": "mxfp4"}, {"quant_method": "gpt_oss_mxfp4"}
CT_MXFP4 = compressed(
    "mxfp4-pack-quantized",
    FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
)
CT_NVFP4 = compressed("nvfp4-pack-quantized", FP4 | {"strategy": "tensor_group", "group_size": 16})
MODELOPT = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16}
GPT_OSS = {"kind": GptOssRoutedExperts, "activation": "swigluoai", "has_bias": True}
MINIMAX = {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1.0}

channel_fp8 = partial(checkpoints.fp8, per_channel=True)
int4 = partial(checkpoints.compressed_int4, group=32)
int4_zeros = partial(int4, symmetric=False)

# The checkpoint's quantization_config, how it stores a matrix, and the layer's fields.
RUN = {
    "biases": (None, checkpoints.dense, {"has_bias": True}),
    "step": (None, checkpoints.dense, {"activation": "swiglustep"}),
    "minimax": (None, checkpoints.dense, MINIMAX | {"swiglu_limit": 2.0}),
    "gpt_oss_dense": (None, checkpoints.dense, GPT_OSS),
    "fp8_channel": (CHANNEL, channel_fp8, {"swiglu_limit": 1.0}),
    "fp8_tensor": (TENSOR, partial(checkpoints.fp8, per_channel=False), {"has_bias": True}),
    "int4": (int_config(128), partial(int4, group=128), {"ranks": EP_RANK}),
    "int4_zeros": (int_config(32, symmetric=False), int4_zeros, {"ranks": TP_RANK}),
    "int4_gpt_oss": (int_config(32), int4, GPT_OSS),
    "gptq": (GPTQ, partial(checkpoints.gptq, group=64), {"ranks": TP_RANK}),
    "gptq_biases": (GPTQ, partial(checkpoints.gptq, group=64), {"has_bias": True}),
    "awq": (AWQ, partial(checkpoints.awq, group=32), {"ranks": TP_RANK}),
    "mxfp4_clamped": (MXFP4, checkpoints.mxfp4, {"swiglu_limit": 1.0}),
    "mxfp4_compressed": (CT_MXFP4, partial(checkpoints.mxfp4, name="weight_packed"), {}),
    "gpt_oss": (GPT_OSS_MXFP4, checkpoints.mxfp4, GPT_OSS),
    # Three groups of 32 for two ranks, so this one gets one group and one of zeros.
    "gpt_oss_tp_rank": (GPT_OSS_MXFP4, checkpoints.mxfp4, GPT_OSS | {"ffn": 96, "ranks": TP_RANK}),
    "nvfp4_compressed": (CT_NVFP4, partial(checkpoints.nvfp4, compressed=True), {}),
    "nvfp4_modelopt": (MODELOPT, partial(checkpoints.nvfp4, compressed=False), {}),
}
LEAVE = {
    "fixed_scales": (TENSOR | {"activation_scheme": "static"}, {}),
    "int8": (int_config(32, bits=8), {}),
    "group_16": (int_config(16), {}),
    "dropped_biases": (CHANNEL, {"has_bias": True}),
    "other_alpha": (None, MINIMAX | {"swiglu_alpha": 1.5, "swiglu_limit": 7.0}),
    "other_limit": (None, GPT_OSS | {"swiglu_limit": 5.0}),
    "unknown_order": (MXFP4, {"activation": "swigluoai"}),
    "gpt_oss_constants": (GPT_OSS_MXFP4, {}),
}


def choose_repacking_kernels():
    """As on Hopper. A layer that kept such a choice would be wrong, or would not load."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, nvfp4

    choices = {
        "select_fp8_moe_backend": fp8.Fp8MoeBackend.MARLIN,
        "select_wna16_moe_backend": int_wna16.WNA16MoEBackend.HUMMING,
        "select_mxfp4_moe_backend": mxfp4.Mxfp4MoeBackend.MARLIN,
        "select_deepseek_v4_mxfp4_moe_backend": mxfp4.Mxfp4MoeBackend.MARLIN,
        "select_nvfp4_moe_backend": nvfp4.NvFp4MoeBackend.MARLIN,
    }
    modules = [f"{QUANTIZATION}.{name}" for name in ("auto_gptq", "auto_awq", "mxfp4", "modelopt")]
    modules += [f"{COMPRESSED}_{name}" for name in ("wna16", "w8a8_fp8", "w4a4_nvfp4")]
    for module in map(importlib.import_module, modules):
        for name, backend in choices.items():
            setattr(module, name, lambda *_, backend=backend, **__: (backend, MarlinExperts))


def quantize_in_torch(floats, scale):
    return (floats / scale).to(torch.float8_e4m3fn), scale


def build(name, config, fields):
    if config is not None:
        config = get_quantization_config(config["quant_method"]).from_config(copy.deepcopy(config))
    return probe.build(name, quantization=config, **fields)


def draw_expert(layer, store):
    """The gate, up and down matrices: each one's tensors, and its weights and bias in fp32."""
    ffn, matrices = layer.moe_config.intermediate_size, []
    for rows, columns in ((ffn, HIDDEN), (ffn, HIDDEN), (HIDDEN, ffn)):
        tensors, exact = store(rows, columns, DTYPE)
        bias = (4 * torch.randn(rows) * layer.moe_config.has_bias).bfloat16()
        if layer.moe_config.has_bias:
            tensors["bias"] = bias
        matrices.append((tensors, exact, bias.float()))
    return matrices


def load_expert(layer, expert, gate, up, down):
    shards = {"w1": gate, "w3": up, "w2": down}
    if isinstance(layer, GptOssRoutedExperts):
        both = {name: torch.stack([gate[name], up[name]], 1).flatten(0, 1) for name in gate}
        shards = {"gpt_oss_w13": both, "gpt_oss_w2": down}
        if layer.quant_config is None:
            shards = {shard: one | {"weight": one["weight"].T} for shard, one in shards.items()}
    for shard, tensors in shards.items():
        for name, tensor in tensors.items():
            name = f"w2_{name}" if shard.endswith("w2") else f"w13_{name}"
            layer.weight_loader(getattr(layer, name), tensor, name, shard, expert)


def load(layer, store, seed):
    torch.manual_seed(seed)
    experts = [draw_expert(layer, store) for _ in range(EXPERTS)]
    for expert, matrices in enumerate(experts):
        load_expert(layer, expert, *(tensors for tensors, _, _ in matrices))
    return [[(exact, bias) for _, exact, bias in matrices] for matrices in experts]


def activate(layer, gate, up):
    name = layer.activation.value
    limit = layer.swiglu_limit or (torch.inf if name == "silu" else 7)
    up = up.clamp(-limit, limit)
    if name == "swiglustep":
        return silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    return silu(gate) * up if name == "silu" else gate * torch.sigmoid(1.702 * gate) * (up + 1)


def reference(layer, exact, hidden, weights, ids):
    config, result = layer.moe_config, torch.zeros(hidden.shape)
    width, first = config.intermediate_size_per_partition, config.ep_rank * layer.local_num_experts
    share = slice(config.tp_rank * width, (config.tp_rank + 1) * width)
    for expert in range(first, first + layer.local_num_experts):
        *halves, (w_down, down_bias) = exact[expert]
        inner = activate(layer, *((hidden.float() @ w.T + bias)[:, share] for w, bias in halves))
        out = inner @ w_down[:, share].T + down_bias * (config.tp_rank == 0)
        result += out * (weights * (ids == expert)).sum(1, keepdim=True)
    return result


def memory_of(layer):
    storages = [parameter.untyped_storage() for parameter in layer.parameters()]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def run_taken(layer, store):
    for name, parameter in layer.named_parameters():
        if name.endswith("bias") and not GPU:  # the interpreter has no bf16
            parameter.data = parameter.data.to(DTYPE)
    exact, before = load(layer, store, 0), memory_of(layer)
    layer.quant_method.process_weights_after_loading(layer)
    after = memory_of(layer)
    # Large tokens and biases reach the clamps.
    calls = [(3 * x, *routes) for x, *routes in (probe.draw_call(layer, n) for n in TOKENS)]

    def error(call):
        return probe.error(probe.run(layer, call), reference(layer, exact, *call))

    errors = list(map(error, calls))
    for rows in layer.get_expert_weights():  # as EPLB moves experts
        rows.view(torch.uint8).copy_(rows.view(torch.uint8).roll(1, 0))
    first, count = layer.moe_config.ep_rank * layer.local_num_experts, layer.local_num_experts
    exact.insert(first, exact.pop(first + count - 1))
    return {
        "experts": type(layer.quant_method.moe_kernel.fused_experts).__name__,
        "errors": errors,
        "error_after_moving": error(calls[0]),
        "new_memory": sum(after[key] for key in after.keys() - before.keys()) / sum(after.values()),
    }


def run_as_benchmark(dtype, as_gpt_oss):
    """The layer that `bench layer` builds for a peer. Here the plug-in gives it our kernel."""
    with mock.patch("moetune.targets.engine.installed.installed_version", lambda _: "0.35.0"):
        from moetune.bench import gpt_oss, vllm_layers
    from moetune.kernels import checks, topk
    from moetune.ops.reference import output_error
    from moetune.spec import Shape
    from moetune.tuner.routing import parse_routing
    from moetune.tuner.workers.workload import Workloads

    def route(hidden, logits, top_k, renormalize):
        return *topk.fused_topk(logits, top_k, renormalize=renormalize), None

    shape = Shape(4, 2, HIDDEN, 128, dtype)
    with (
        mock.patch.object(shape.weights, "token_dtype", str(DTYPE).removeprefix("torch.")),
        mock.patch.object(vllm_layers, "_MOST_TOKENS", max(TOKENS)),
        mock.patch.object(vllm_layers, "fused_topk", vllm_layers.fused_topk if GPU else route),
    ):
        work = Workloads(shape, parse_routing("uniform", shape), 0, checks.INTERPRETER, DEVICE)[3]
        work = gpt_oss.workload_like(shape, work) if as_gpt_oss else work
        peer = vllm_layers.EngineLayer("auto", shape, work.calls[-1])
        for parameter in peer._layer.parameters():
            if parameter.dtype == torch.bfloat16:
                parameter.data = parameter.data.to(DTYPE)
        out = peer.bind(work.calls[-1])()
    return {"error": output_error(out, work.expected) / work.tolerance}


def probe_formats():
    choose_repacking_kernels()
    if not GPU:  # the engine requantises a matrix's halves to one scale
        importlib.import_module("vllm._custom_ops").scaled_fp8_quant = quantize_in_torch
    layers = torch.nn.ModuleDict()

    def take(name, config, store, fields):
        layers[name] = build(name, config, fields)
        return run_taken(layers[name], store)

    def leave(name, config, fields):
        layers[name] = build(name, config, fields)
        return {"experts": layers[name].quant_method.experts_cls.__name__}

    facts = {name: probe.attempt(take, name, *RUN[name]) for name in RUN}
    facts |= {name: probe.attempt(leave, name, *LEAVE[name]) for name in LEAVE}
    for dtype in ("fp8_channel", "fp8_tensor", "int4_g32", "mxfp4", "nvfp4"):
        facts[f"bench_{dtype}"] = probe.attempt(run_as_benchmark, dtype, False)
    facts["bench_gpt_oss"] = probe.attempt(run_as_benchmark, "mxfp4", True)
    return layers, facts


if __name__ == "__main__":
    probe.main(Path(sys.argv[1]), probe_formats)
