"""Which of vLLM's MoE layers our kernels run exactly, and why not the others."""

import math
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from moetune.errors import MoetuneError, NoGpuError
from moetune.kernels import checks
from moetune.spec import ACTIVATIONS, MAX_EXPERTS, MAX_WIDTH
from moetune.weights import BF16, BLOCK64_FP8, BLOCK_FP8, FP16, WeightFormat

OWN_LAYER = "the model has an expert layer of its own, {}"

# Classes are matched by exact name, since a model's subclass may compute something else.
_LAYERS = ("RoutedExperts", "TransformersRoutedExperts")
_UNQUANTIZED_METHOD = "UnquantizedFusedMoEMethod"
# Where each FP8 method keeps the block of its scales, after any refinement.
_FP8_METHODS = {
    "Fp8MoEMethod": "moe_block_shape",
    "CompressedTensorsW8A8Fp8MoEMethod": "weight_block_size",
}
_TOKEN_FORMATS = {torch.bfloat16: BF16, torch.float16: FP16}
_FP8_FORMATS = {one.scale_block: one for one in (BLOCK_FP8, BLOCK64_FP8)}
# vLLM counts "relu2" as gated, but only its ungated form has one meaning in all its kernels.
_ACTIVATIONS = frozenset(ACTIVATIONS) - {"relu2"}
_HOPPER = 90


class UnsupportedLayerError(MoetuneError):
    """A layer that has to stay with the engine. The message is a clause that says why."""


def supported_format(layer: Any, method: Any) -> WeightFormat:
    """The weight format of a `RoutedExperts` that we can run with this quantisation method."""
    if type(layer).__name__ not in _LAYERS:
        raise UnsupportedLayerError(OWN_LAYER.format(type(layer).__name__))
    moe = layer.moe_config
    _check_deployment(moe)
    weights = _format_of(layer, method)
    if moe.has_bias:
        raise UnsupportedLayerError("the experts have biases")
    if moe.qat_activation_key is not None:
        raise UnsupportedLayerError("the model asks for its own quantisation of activations")
    options = ApplyMoEActivationConfig.from_configs(moe, FUSED_MOE_UNQUANTIZED_CONFIG)
    check_activation(moe.activation.value, options)
    _check_sizes(moe, weights)
    _check_device()
    return weights


def check_activation(name: str, options: Any) -> None:
    """`options` is an `ApplyMoEActivationConfig`, which can change what a name means."""
    if name not in _ACTIVATIONS:
        raise UnsupportedLayerError(f"moetune has no {name} activation")
    if options != ApplyMoEActivationConfig(clamp_limit=options.clamp_limit):
        raise UnsupportedLayerError(f"its {name} activation has an alpha or a beta")
    limit = options.clamp_limit
    if limit is not None and (name != "silu" or not 0 < limit < math.inf):
        raise UnsupportedLayerError(f"its {name} activation is clamped at {limit}")


def _check_deployment(moe: Any) -> None:
    if moe.moe_backend != "auto":
        raise UnsupportedLayerError(f"--moe-backend {moe.moe_backend} was asked for")
    if moe.is_lora_enabled:
        raise UnsupportedLayerError("LoRA is on")
    if envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedLayerError("VLLM_BATCH_INVARIANT is set, and we choose kernels by batch")
    ranks = moe.moe_parallel_config
    dispatches = ranks.use_all2all_kernels and not ranks.use_ag_rs_all2all_kernels
    if dispatches or ranks.use_passthrough_all2all:
        raise UnsupportedLayerError(f"its tokens arrive by the {ranks.all2all_backend} all-to-all")


def _format_of(layer: Any, method: Any) -> WeightFormat:
    name, tokens = type(method).__name__, layer.moe_config.in_dtype
    if name != _UNQUANTIZED_METHOD and name not in _FP8_METHODS:
        raise UnsupportedLayerError(f"moetune has no kernel for the weights of {name}")
    if tokens not in _TOKEN_FORMATS:
        raise UnsupportedLayerError(f"its tokens are {tokens}")
    if name == _UNQUANTIZED_METHOD:
        if layer.params_dtype != tokens:
            raise UnsupportedLayerError(f"its weights are {layer.params_dtype}, unlike its tokens")
        return _TOKEN_FORMATS[tokens]
    block = getattr(method, _FP8_METHODS[name])
    if block is None:
        raise UnsupportedLayerError("its FP8 scales are for each tensor or channel, not block")
    rows, columns = block
    if (rows, columns) not in _FP8_FORMATS:
        raise UnsupportedLayerError(f"its FP8 scales are in blocks of {rows} x {columns}")
    return _FP8_FORMATS[rows, columns]


def _check_sizes(moe: Any, weights: WeightFormat) -> None:
    experts, hidden, ffn = (
        moe.num_local_experts,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
    )
    sizes = f"E={experts} H={hidden} F={ffn}"
    if not 0 < experts <= MAX_EXPERTS or max(hidden, ffn) > MAX_WIDTH:
        raise UnsupportedLayerError(f"{sizes} is outside moetune's limits")
    if weights.scale_block and math.gcd(hidden, ffn) % weights.scale_block[0]:
        raise UnsupportedLayerError(f"its blocks of FP8 scales do not divide {sizes}")


def _check_device() -> None:
    try:
        device = checks.current_device()
    except NoGpuError:
        raise UnsupportedLayerError("it is not on a GPU") from None
    # Elsewhere our kernels were never measured against the engine's.
    if device.capability != _HOPPER and device is not checks.INTERPRETER:
        raise UnsupportedLayerError(f"the plug-in is for Hopper GPUs, not {device.name}")
