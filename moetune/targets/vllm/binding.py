"""The installed vLLM's Triton kernel, run by the class that serves it.

vLLM's `fused_experts` would be simpler to call, but unlike serving it reads no `_down` table, and
it quantises in another way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels.triton_api import share_across_token_counts
from moetune.ops import LayerInputs
from moetune.spec import Config, Shape
from moetune.spec.devices import local_device
from moetune.targets.engine import formats
from moetune.targets.engine.fp8_scales import split_scales
from moetune.targets.engine.row_scales import scale_arguments
from moetune.targets.vllm import rules
from moetune.targets.vllm.package import PACKAGE
from moetune.targets.vllm.sharding import SHARDING

with PACKAGE.importing():
    from vllm.model_executor.layers.fused_moe import config as moe
    from vllm.model_executor.layers.fused_moe.activation import (
        MoEActivation,
        apply_moe_activation_supported,
    )
    from vllm.model_executor.layers.fused_moe.experts import triton_moe
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        fused_moe_kernel,
        fused_moe_kernel_gptq_awq,
    )
    from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
    from vllm.platforms import current_platform

    _look_up = triton_moe.try_get_optimal_moe_config

share_across_token_counts(fused_moe_kernel)
share_across_token_counts(fused_moe_kernel_gptq_awq)

_MAX_EXPERTS = 992  # the sort pads them to a multiple of 32, which must stay below 1,024


def check_shape(shape: Shape) -> None:
    if not apply_moe_activation_supported(MoEActivation(shape.activation)):
        raise InputError(f"vLLM's Triton kernel has no {shape.activation} activation")
    if (experts := shape.experts * shape.ep_size) > _MAX_EXPERTS:
        raise InputError(f"vLLM's Triton kernel takes {_MAX_EXPERTS} experts, not {experts}")
    block = SHARDING.fp8_block(shape)
    if block and (shape.hidden % max(block) or shape.ffn % max(block)):
        raise InputError(
            f"vLLM cannot split H={shape.hidden} and F={shape.ffn} into blocks of FP8 scales"
        )
    if formats.is_fp8(shape) and not (
        current_platform.supports_fp8() and current_platform.fp8_dtype() == torch.float8_e4m3fn
    ):
        raise InputError("tuning vLLM's FP8 needs a GPU that computes in float8_e4m3fn")


def default_config(shape: Shape, tokens: int) -> Config:
    scheme, packed = formats.scheme(shape), shape.weights.per_element
    row = _look_up(
        (shape.experts, shape.up_width, shape.hidden // packed),
        (shape.experts, shape.hidden, shape.ffn // packed),
        shape.top_k,
        None if scheme == "int8_w8a8" else scheme,  # for which vLLM's tables have no word
        tokens,
        block_shape=SHARDING.block_shape(shape),
    )
    return rules.from_row(row, local_device(), shape)


def bind(shape: Shape, inputs: LayerInputs, config: Config | None) -> Callable[[], Tensor]:
    """With no config, vLLM's own loader chooses one at each call."""
    hidden, activation = inputs.hidden, MoEActivation(shape.activation)
    all_experts = shape.experts if inputs.expert_map is None else len(inputs.expert_map)
    layer = moe.FusedMoEConfig(
        num_experts=all_experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.ffn,
        num_local_experts=shape.experts,
        num_logical_experts=all_experts,
        activation=activation,
        device=hidden.device,
        routing_method=moe.RoutingMethodType.Default,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=hidden.dtype,
    )
    is_grouped = formats.group_size(shape.dtype) is not None
    kind = triton_moe.TritonWNA16Experts if is_grouped else triton_moe.TritonExperts
    experts = kind(layer, _quantization(shape, inputs))
    row = None if config is None else rules.to_row(config, shape)
    sizes = experts.workspace_shapes(
        len(hidden), shape.up_width, shape.hidden, shape.top_k, all_experts, shape.experts,
        None, activation,
    )  # fmt: skip

    def call() -> Tensor:
        workspace13, workspace2, output = map(hidden.new_empty, sizes)
        rows, scales = moe_kernel_quantize_input(
            hidden,
            experts.a1_scale,
            experts.quant_dtype,
            experts.per_act_token_quant,
            experts.block_shape,
        )
        with _table_row(row):
            experts.apply(
                output=output,
                hidden_states=rows,
                w1=inputs.w_up,
                w2=inputs.w_down,
                topk_weights=inputs.topk_weights,
                topk_ids=inputs.topk_ids,
                activation=activation,
                global_num_experts=all_experts,
                expert_map=inputs.expert_map,
                a1q_scale=scales,
                a2_scale=experts.a2_scale,
                workspace13=workspace13,
                workspace2=workspace2,
                expert_tokens_meta=None,
                apply_router_weight_on_input=False,
            )
        return output

    return call


@contextmanager
def _table_row(config: Config | None) -> Iterator[None]:
    """Answer vLLM's lookup as a table with this row would.

    `override_config` would also switch off the `_down` table, which an exported table does not.
    """
    if config is not None:
        triton_moe.try_get_optimal_moe_config = lambda *_, **__: dict(config)
    try:
        yield
    finally:
        triton_moe.try_get_optimal_moe_config = _look_up


def _quantization(shape: Shape, inputs: LayerInputs) -> "moe.FusedMoEQuantConfig":
    if inputs.w_up_scale is None or inputs.w_down_scale is None:
        return moe.FUSED_MOE_UNQUANTIZED_CONFIG
    stored, block = shape.weights.scale_block, SHARDING.fp8_block(shape)
    if stored and block:
        return moe.fp8_w8a8_moe_quant_config(
            split_scales(inputs.w_up_scale, inputs.w_up, stored, block),
            split_scales(inputs.w_down_scale, inputs.w_down, stored, block),
            block_shape=list(block),
        )
    options: dict[str, object] = {"block_shape": SHARDING.block_shape(shape)}
    if formats.scales_each_token(shape):
        options = dict.fromkeys(("a1_scale", "a2_scale"))
        options |= {"per_act_token_quant": True, "per_out_ch_quant": True}
    build = getattr(moe, f"{formats.scheme(shape)}_moe_quant_config")
    return build(**scale_arguments(shape, inputs), **options)
