"""Keeps MXFP4 weights packed for our kernels, where SGLang's Triton runner would widen them."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo

from moetune.integrations.gate_rows import put_gate_rows_first
from moetune.integrations.sglang.call import ExpertsCall
from moetune.integrations.sglang.kernels import why_inexact

_NO_UPDATES = "moetune has reordered the MXFP4 experts' rows. Unset MOETUNE_PLUGIN to update them"


def process_weights(original: Callable[..., None], method: Any, layer: Any) -> None:
    """A layer that is widened instead comes to our kernels later, as one in bf16."""
    if not _reaches_our_kernels(method, layer):
        original(method, layer)
        return
    config = method.moe_runner_config
    if config.gemm1_alpha is not None and config.gate_up_interleaved:
        put_gate_rows_first(layer.w13_weight, layer.w13_weight_scale, _bias(layer, "w13"))
        layer._derived_weight_cache_error = _NO_UPDATES  # with which SGLang refuses an update
    layer.moetune_keeps_mxfp4 = True


def apply(original: Callable[..., Any], method: Any, layer: Any, dispatch_output: Any) -> Any:
    if not getattr(layer, "moetune_keeps_mxfp4", False):
        return original(method, layer, dispatch_output)
    weights = TritonMoeQuantInfo(
        w13_weight=layer.w13_weight,
        w2_weight=layer.w2_weight,
        b13=_bias(layer, "w13"),
        b2=_bias(layer, "w2"),
        w13_scale=layer.w13_weight_scale,
        w2_scale=layer.w2_weight_scale,
    )
    return method.runner.run(dispatch_output, weights)


def _bias(layer: Any, prefix: str) -> torch.Tensor | None:
    return getattr(layer, f"{prefix}_weight_bias", None)


def _reaches_our_kernels(method: Any, layer: Any) -> bool:
    """Settled before the first call, since SGLang's kernel cannot take the packed weights back."""
    runner, lora = getattr(method, "runner", None), runtime_context.get_lora()
    if (
        type(method).__name__ != "Mxfp4MoEMethod"  # a subclass may lay its weights out otherwise
        or runner is None
        or not runner.runner_backend.is_triton()
        or runner.fused_func is None  # an all-to-all
        or lora.enable_lora
        or lora.lora_paths
    ):
        return False
    config, w_down = method.moe_runner_config, layer.w2_weight
    routes = w_down.new_empty((0, config.top_k))
    call = ExpertsCall(
        w_down.new_empty((0, w_down.shape[1]), dtype=config.params_dtype),
        layer.w13_weight, w_down, routes, routes, _bias(layer, "w13"), _bias(layer, "w2"),
        w1_scale=layer.w13_weight_scale, w2_scale=layer.w2_weight_scale,
        activation=config.activation, is_gated=config.is_gated, no_combine=config.no_combine,
        apply_router_weight_on_input=config.apply_router_weight_on_input,
        routed_scaling_factor=config.routed_scaling_factor, gemm1_alpha=config.gemm1_alpha,
        gemm1_limit=config.gemm1_clamp_limit, swiglu_limit=config.swiglu_limit,
    )  # fmt: skip
    return call.weight_format() is not None and why_inexact(call) is None
