"""Which of moetune's weight formats a layer on vLLM's Triton kernels has."""

from typing import Any

from moetune.kernels.checks import FORMATS
from moetune.weights import (
    BLOCK_FP8,
    CHANNEL_FP8,
    CHANNEL_INT8,
    CHANNEL_INT8_A16,
    GROUP_INT8,
    INT4,
    TENSOR_FP8,
    WeightFormat,
)


def format_of(experts: Any) -> WeightFormat | None:
    """None if `--target vllm` does not tune it. Split FP8 blocks count as the checkpoint's."""
    quantization = experts.quant_config
    block, by_token = quantization.block_shape, quantization.per_act_token_quant
    if quantization.quant_dtype is None and quantization.weight_quant_dtype is None:
        return FORMATS[experts.moe_config.in_dtype]
    if quantization.use_fp8_w8a8:
        return BLOCK_FP8 if block else CHANNEL_FP8 if by_token else TENSOR_FP8
    if quantization.use_int8_w8a8:
        return CHANNEL_INT8 if by_token and not block else None
    if quantization.use_int8_w8a16:
        return _in_groups(GROUP_INT8, block[1]) if block else CHANNEL_INT8_A16
    if quantization.use_int4_w4a16 and block:
        return _in_groups(INT4, block[1])
    return None


def _in_groups(family: tuple[WeightFormat, ...], group: int) -> WeightFormat | None:
    return next((one for one in family if one.scale_block == (1, group)), None)
