"""vLLM's quantisation methods whose weights our kernels read, and the format of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moetune.integrations.vllm.refusal import UnsupportedLayerError
from moetune.weights import (
    BF16,
    BLOCK64_FP8,
    BLOCK_FP8,
    CHANNEL_FP8,
    FP16,
    INT4,
    MXFP4,
    NVFP4,
    TENSOR_FP8,
    WeightFormat,
)

TOKEN_FORMATS = {torch.bfloat16: BF16, torch.float16: FP16}
_BLOCK_FORMATS = {one.scale_block: one for one in (BLOCK_FP8, BLOCK64_FP8)}
_INT4_FORMATS = {one.group: one for one in INT4}


class Method(NamedTuple):
    """What we know of one of vLLM's classes."""

    format_of: Callable[[Any], WeightFormat]  # given an object of the class
    backend_field: str  # where that keeps the engine's choice of a kernel
    # The member of that field's enum which pads least. Models read the field to learn how the
    # weights lie, so it must not go on naming a kernel that repacks them.
    plain_backend: str
    keeps_biases: bool = False
    serves_gpt_oss: bool = False  # so its rows are known to alternate under that activation


def _unquantized(method: Any) -> WeightFormat:
    return TOKEN_FORMATS[method.moe.in_dtype]


def _fp8(method: Any) -> WeightFormat:
    fixed = method.quant_config.activation_scheme == "static"
    return _fp8_format(method.moe_block_shape, TENSOR_FP8, fixed)  # the block after any refinement


def _compressed_fp8(method: Any) -> WeightFormat:
    by_rows = CHANNEL_FP8 if method.weight_quant.strategy == "channel" else TENSOR_FP8
    return _fp8_format(method.weight_block_size, by_rows, method.static_input_scales)


def _fp8_format(block: list[int] | None, otherwise: WeightFormat, fixed: bool) -> WeightFormat:
    if fixed:  # they clip, and our kernels find each token's own
        raise UnsupportedLayerError("its activations have fixed scales")
    if block is None:
        return otherwise
    rows, columns = block
    if (rows, columns) not in _BLOCK_FORMATS:
        raise UnsupportedLayerError(f"its FP8 scales are in blocks of {rows} x {columns}")
    return _BLOCK_FORMATS[rows, columns]


def _compressed_int(method: Any) -> WeightFormat:
    if method.weight_quant.actorder == "group":
        raise UnsupportedLayerError("its weights are in grouped act-order")
    if method.weight_quant.type != "int":
        raise UnsupportedLayerError(f"its {method.num_bits}-bit weights are not integers")
    return _int_format(method.num_bits, method.group_size)


def _gptq(method: Any) -> WeightFormat:
    if method.quant_config.desc_act or not method.quant_config.is_sym:
        raise UnsupportedLayerError("its GPTQ weights have act-order or zero points")
    return _int_format(method.quant_config.weight_bits, method.quant_config.group_size)


def _awq(method: Any) -> WeightFormat:
    if not method.quant_config.zero_point:
        raise UnsupportedLayerError("its AWQ weights have no zero points")
    return _int_format(method.quant_config.weight_bits, method.quant_config.group_size)


def _int_format(bits: int, group: int) -> WeightFormat:
    if bits != 4 or group not in _INT4_FORMATS:
        scaled = "by rows" if group == -1 else f"in groups of {group}"
        raise UnsupportedLayerError(f"its weights are int{bits}, scaled {scaled}")
    return _INT4_FORMATS[group]


def _mxfp4(method: Any) -> WeightFormat:
    return MXFP4


def _compressed_nvfp4(method: Any) -> WeightFormat:
    return NVFP4


def _modelopt_nvfp4(method: Any) -> WeightFormat:
    if method.csf_scales or method.quant_config.group_size != NVFP4.group:
        raise UnsupportedLayerError("its NVFP4 scales are compressed, or not in groups of 16")
    return NVFP4


# Classes are matched by exact name, since a model's subclass may compute something else.
METHODS = {
    "UnquantizedFusedMoEMethod": Method(_unquantized, "unquantized_backend", "TRITON", True, True),
    "Fp8MoEMethod": Method(_fp8, "fp8_backend", "TRITON", True),
    "CompressedTensorsW8A8Fp8MoEMethod": Method(_compressed_fp8, "fp8_backend", "TRITON"),
    "CompressedTensorsWNA16MoEMethod": Method(
        _compressed_int, "wna16_backend", "TRITON", True, True
    ),
    "AutoGPTQMoEMethod": Method(_gptq, "wna16_moe_backend", "TRITON", True),
    "AutoAWQMoEMethod": Method(_awq, "wna16_moe_backend", "TRITON"),
    "GptOssMxfp4MoEMethod": Method(_mxfp4, "mxfp4_backend", "EMULATION", True, True),
    "Mxfp4MoEMethod": Method(_mxfp4, "mxfp4_backend", "EMULATION", True),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Method(_mxfp4, "mxfp4_backend", "EMULATION"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Method(_compressed_nvfp4, "nvfp4_backend", "EMULATION"),
    "ModelOptNvFp4FusedMoE": Method(_modelopt_nvfp4, "nvfp4_backend", "EMULATION"),
}


def known_method(method: Any) -> Method:
    name = type(method).__name__
    if name not in METHODS:
        raise UnsupportedLayerError(f"moetune has no kernel for the weights of {name}")
    return METHODS[name]
