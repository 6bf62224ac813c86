"""The `quantization_config` of a checkpoint that has only its experts quantised."""

from typing import Any

from moetune.errors import InputError
from moetune.weights import CHANNEL_FP8, INT4, MXFP4, NVFP4, TENSOR_FP8, WeightFormat

_DENSE_LAYERS = (*(f"self_attn.{letter}_proj" for letter in "qkvo"), "mlp.gate")
_FP8 = {"num_bits": 8, "type": "float"}
# vLLM finds a layer's scheme under the names of its first expert's matrices.
_EXPERTS = [r"re:.*experts\.\d+\..*"]


def quantization_config(weights: WeightFormat, layers: int = 1) -> dict[str, Any]:
    """As the tool that usually writes the format has it. Attention, routers and head stay dense."""
    if weights is MXFP4:
        return {"quant_method": "mxfp4"}
    if weights is CHANNEL_FP8:
        activations = _FP8 | {"strategy": "token", "dynamic": True}
        return _compressed("float-quantized", _FP8 | {"strategy": "channel"}, activations)
    if weights is TENSOR_FP8 or weights.activation_group:
        block = {"weight_block_size": list(weights.scale_block)} if weights.scale_block else {}
        dense = [f"model.layers.{n}.{name}" for n in range(layers) for name in _DENSE_LAYERS]
        ignored = {"ignored_layers": [*dense, "lm_head"]}
        return {"quant_method": "fp8", "activation_scheme": "dynamic", **block, **ignored}
    if weights is NVFP4:
        scheme = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        return _compressed("nvfp4-pack-quantized", scheme, None)
    for int4 in INT4:
        if weights is int4:
            scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": int4.group}
            return _compressed("pack-quantized", scheme, None)
    raise InputError(f"the benchmarks cannot describe {weights.name} to vLLM")


def _compressed(
    packing: str, weights: dict[str, Any], activations: dict[str, Any] | None
) -> dict[str, Any]:
    group = {"targets": list(_EXPERTS), "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"experts": group},
    }
