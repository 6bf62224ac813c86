"""Which of vLLM's MoE layers our kernels run exactly, and why not the others."""

import math
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.config.quantization import user_activation_override
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from moetune.errors import NoGpuError
from moetune.integrations.vllm.activations import GPT_OSS, our_activation
from moetune.integrations.vllm.methods import TOKEN_FORMATS, known_method
from moetune.integrations.vllm.refusal import UnsupportedLayerError
from moetune.kernels import checks
from moetune.spec import MAX_EXPERTS, MAX_WIDTH
from moetune.weights import WeightFormat

OWN_LAYER = "the model has an expert layer of its own, {}"

# Classes are matched by exact name, since a model's subclass may compute something else.
_LAYERS = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")
_GPT_OSS_METHOD = "GptOssMxfp4MoEMethod"
_HOPPER = 90


def supported_format(layer: Any, method: Any) -> WeightFormat:
    """The weight format of a `RoutedExperts` that we can run with this quantisation method."""
    if type(layer).__name__ not in _LAYERS:
        raise UnsupportedLayerError(OWN_LAYER.format(type(layer).__name__))
    moe = layer.moe_config
    _check_deployment(moe)
    weights = _format_of(layer, method)
    if moe.has_bias and not known_method(method).keeps_biases:
        raise UnsupportedLayerError(f"{type(method).__name__} does not load its biases")
    _check_quantization_of_activations(moe, weights)
    _check_activation(moe, method)
    _check_sizes(moe, method, weights)
    _check_device()
    return weights


def _check_deployment(moe: Any) -> None:
    if moe.moe_backend != "auto":
        raise UnsupportedLayerError(f"--moe-backend {moe.moe_backend} was asked for")
    if moe.is_lora_enabled:
        raise UnsupportedLayerError("LoRA is on")
    ranks = moe.moe_parallel_config
    dispatches = ranks.use_all2all_kernels and not ranks.use_ag_rs_all2all_kernels
    if dispatches or ranks.use_passthrough_all2all:
        raise UnsupportedLayerError(f"its tokens arrive by the {ranks.all2all_backend} all-to-all")


def _format_of(layer: Any, method: Any) -> WeightFormat:
    format_of, tokens = known_method(method).format_of, layer.moe_config.in_dtype
    if tokens not in TOKEN_FORMATS:
        raise UnsupportedLayerError(f"its tokens are {tokens}")
    weights = format_of(method)
    if not weights.scaled and layer.params_dtype != tokens:
        raise UnsupportedLayerError(f"its weights are {layer.params_dtype}, unlike its tokens")
    return weights


def _check_quantization_of_activations(moe: Any, weights: WeightFormat) -> None:
    """With 4-bit weights ours stay in 16 bits, as Marlin's do, unless someone insists."""
    if moe.qat_activation_key is not None:
        raise UnsupportedLayerError("the model asks for its own quantisation of activations")
    if not weights.code:
        return
    asked_for, _ = user_activation_override("moe", get_current_vllm_config_or_none())
    if asked_for is not None or envs.VLLM_HUMMING_INPUT_QUANT_CONFIG:
        raise UnsupportedLayerError("quantised activations were asked for")
    if envs.VLLM_STRICT_QUANT_SCHEME:
        raise UnsupportedLayerError("VLLM_STRICT_QUANT_SCHEME is set")


def _check_activation(moe: Any, method: Any) -> None:
    name, kind = moe.activation.value, type(method).__name__
    our_activation(name, ApplyMoEActivationConfig.from_configs(moe, FUSED_MOE_UNQUANTIZED_CONFIG))
    # Beside other methods, vLLM's kernels do not agree on the order of the rows. And gpt-oss's
    # method adds that model's constants to any activation.
    if (name == GPT_OSS and not known_method(method).serves_gpt_oss) or (
        name != GPT_OSS and kind == _GPT_OSS_METHOD
    ):
        raise UnsupportedLayerError(f"{name} has no one meaning with {kind}")


def _check_sizes(moe: Any, method: Any, weights: WeightFormat) -> None:
    experts, hidden, ffn = (
        moe.num_local_experts,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
    )
    sizes = f"E={experts} H={hidden} F={ffn}"
    if not 0 < experts <= MAX_EXPERTS or max(hidden, ffn) > MAX_WIDTH:
        raise UnsupportedLayerError(f"{sizes} is outside moetune's limits")
    if type(method).__name__ == _GPT_OSS_METHOD:
        ffn = moe.intermediate_size  # each rank gets whole groups, and the last one zeros too
    if weights.scale_block and math.gcd(hidden, ffn) % weights.scale_block[1]:
        sharing = "groups of scales" if weights.code else "blocks of FP8 scales"
        raise UnsupportedLayerError(f"its {sharing} do not divide {sizes}")


def _check_device() -> None:
    try:
        device = checks.current_device()
    except NoGpuError:
        raise UnsupportedLayerError("it is not on a GPU") from None
    # Elsewhere our kernels were never measured against the engine's.
    if device.capability != _HOPPER and device is not checks.INTERPRETER:
        raise UnsupportedLayerError(f"the plug-in is for Hopper GPUs, not {device.name}")
