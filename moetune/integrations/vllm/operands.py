"""A layer's scales, zero points and biases, from vLLM's description to our kernels' keywords."""

from typing import Any

from torch import Tensor

from moetune.integrations.vllm.four_bit import FourBitConfig
from moetune.kernels.projection import NO_EXTRAS, Extras
from moetune.weights import CHANNEL_FP8, TENSOR_FP8, WeightFormat


def format_of(quantization: Any) -> WeightFormat | None:
    """None for floats and block FP8, whose tensors say it."""
    if isinstance(quantization, FourBitConfig):
        return quantization.weights
    if not quantization.use_fp8_w8a8 or quantization.block_shape:
        return None
    return CHANNEL_FP8 if quantization.per_out_ch_quant else TENSOR_FP8


def operands(quantization: Any, weights: WeightFormat | None, alternating: bool) -> dict[str, Any]:
    """For one call. Views are not kept, since offloading gives the parameters other memory."""
    up_scale, down_scale = _plain(quantization.w1_scale), _plain(quantization.w2_scale)
    if weights is CHANNEL_FP8:
        assert up_scale is not None and down_scale is not None
        up_scale, down_scale = up_scale[..., 0], down_scale[..., 0]
    up = _extras(quantization.w1_zp, quantization.g1_alphas, quantization.w1_bias)
    down = _extras(quantization.w2_zp, quantization.g2_alphas, quantization.w2_bias)
    return {
        "weights": weights,
        "w_gate_up_scale": up_scale,
        "w_down_scale": down_scale,
        "up_extras": up._replace(interleaved=True) if alternating else up,
        "down_extras": down,
    }


def _extras(zero: Tensor | None, factor: Tensor | None, bias: Tensor | None) -> Extras:
    if zero is None and factor is None and bias is None:
        return NO_EXTRAS
    if factor is not None and factor.shape[1:] == (1,):  # ungated, so it has no halves
        factor = factor[:, 0]
    return Extras(_plain(zero), _plain(factor), _plain(bias))


def _plain(parameter: Tensor | None) -> Tensor | None:
    """Some of vLLM's parameters are subclasses that run Python at each use."""
    return None if parameter is None else parameter.data
