"""The expert layer: checks a call, and carries out its plan."""

from collections.abc import Callable

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.gemm import hopper_serves_down, hopper_serves_up
from moetune.kernels.layer_steps import LayerCall, run_plan
from moetune.kernels.plan import LayerPlan, LayerProblem, Step, plan_layer
from moetune.kernels.quantize import FP8, check_scales
from moetune.kernels.schedule import Routes
from moetune.spec import ACTIVATIONS, Config, Device, check_choice, is_gated
from moetune.targets.native.limits import checked_layer_config


def fused_experts(
    hidden: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    config: Config,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    after_step: Callable[[Step], None] | None = None,
) -> Tensor:
    """Run each token through its experts and sum the weighted results.

    Args:
        hidden: [T, H].
        w_up: [E, 2F, H] with gate rows first, or [E, F, H] for an activation that is not gated.
        w_down: [E, H, F].
        topk_weights: [T, top_k].
        topk_ids: [T, top_k]. An id outside 0..E-1 contributes exactly zero.
        expert_map: [all experts], each one's index on this rank or -1. Applied to the ids first.
        w_up_scale, w_down_scale: for FP8 weights, one fp32 scale per 128 x 128 block.
        after_step: called when each step of the plan has been launched.

    Returns:
        [T, H], in the dtype of `hidden`.
    """
    device = _check_weights(hidden, w_up, w_down, activation)
    routes = Routes.checked(hidden, topk_ids, len(w_down), expert_map)
    checks.check_tensor("topk_weights", topk_weights, topk_ids.shape, checks.FLOATS, hidden)
    call = LayerCall(
        checks.with_dense_rows(hidden),
        w_up,
        w_down,
        check_scales("w_gate_up_scale", w_up_scale, w_up, device),
        check_scales("w_down_scale", w_down_scale, w_down, device),
        checks.FORMATS[w_up.dtype],
        topk_weights.contiguous(),
        routes,
        activation,
        device,
    )
    plan = _plan(call, config)
    if topk_ids.numel() == 0:
        return torch.zeros_like(hidden, memory_format=torch.contiguous_format)
    with checks.on_device_of(hidden):
        return run_plan(plan, call, after_step)


def _check_weights(hidden: Tensor, w_up: Tensor, w_down: Tensor, activation: str) -> Device:
    check_choice("activation", activation, ACTIVATIONS)
    checks.check_tensor("hidden", hidden, (None, None), checks.FLOATS)
    device = checks.tensor_device(hidden)
    width = hidden.shape[1]
    checks.check_tensor("w_down", w_down, (None, width, None), (hidden.dtype, FP8), hidden)
    experts, _, ffn = w_down.shape
    up_shape = (experts, 2 * ffn if is_gated(activation) else ffn, width)
    checks.check_tensor("w_gate_up", w_up, up_shape, (w_down.dtype,), hidden)
    if width == 0 or ffn == 0:
        raise InputError(f"H and F must be at least 1, not {width} and {ffn}")
    return device


def _plan(call: LayerCall, config: Config) -> LayerPlan:
    asked = checked_layer_config(config, call.device, call.weights)
    # Looking at the tensors costs host time, so it is done only where the answer matters.
    problem = LayerProblem(
        call.routes.ids.numel(),
        is_gated(call.activation),
        call.weights,
        bool(asked.up.specialized) and hopper_serves_up(call.hidden, call.w_up),
        bool(asked.down.specialized)
        and hopper_serves_down(call.hidden, call.w_down, bool(asked.down.scatter)),
    )
    return plan_layer(problem, config, call.device)
