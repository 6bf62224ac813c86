"""The expert layer: checks a call, plans it, and carries the plan out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.addressing import (
    hopper_merges,
    hopper_serves_down,
    hopper_serves_up,
    hopper_takes,
)
from moetune.kernels.call import LayerCall, checked_call
from moetune.kernels.layer_steps import run_plan
from moetune.kernels.plan import Batch, LayerPlan, LayerProblem, Step, plan_layer, routes_in_up
from moetune.spec import Config
from moetune.targets.native.clusters import triton_has_clusters
from moetune.targets.native.invariance import LayerSizes, invariant_config
from moetune.targets.native.limits import checked_layer_config, routes_with_more_rows


def fused_experts(
    hidden: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    config: Config,
    *,
    after_step: Callable[[Step], None] | None = None,
    **options: Any,
) -> Tensor:
    """Run each token through its experts and sum the weighted results, with this config.

    `options` are those of `checked_call`. `after_step` is called when each step of the plan has
    been launched.
    """
    call = checked_call(hidden, w_up, w_down, topk_weights, topk_ids, **options)
    return run_call(call, config, after_step)


def run_call(
    call: LayerCall, config: Config, after_step: Callable[[Step], None] | None = None
) -> Tensor:
    plan = plan_call(call, config)
    if call.routes.ids.numel() == 0:
        return call.output().zero_()
    with checks.on_device_of(call.hidden):
        return run_plan(plan, call, after_step)


def plan_call(call: LayerCall, config: Config) -> LayerPlan:
    if call.batch_invariant:
        sizes = LayerSizes(call.routes.experts, call.hidden.shape[1], call.ffn, call.gated)
        config = invariant_config(config, call.device, call.weights, sizes, call.routes.ids.numel())
    asked = checked_layer_config(config, call.device, call.weights)
    routes, up_width = call.routes.ids.numel(), call.w_up.shape[1]
    is_plain = call.router is not None and call.router.is_plain
    up_routes = is_plain and routes_in_up(config, routes, up_width, call.weights)
    # Looking at the tensors costs host time, so it is done only where the answer matters.
    problem = LayerProblem(
        Batch.of(routes),
        call.gated,
        call.weights,
        bool(asked.up.specialized)
        and hopper_takes(call.weights, call.up_extras, call.hidden.dtype)
        and hopper_serves_up(call.hidden, call.w_up),
        bool(asked.down.specialized)
        and hopper_takes(call.weights, call.down_extras, call.hidden.dtype)
        and hopper_serves_down(call.hidden, call.w_down, bool(asked.down.scatter)),
        call.up_extras.interleaved,
        routes_itself=call.router is not None,
        up_routes=up_routes,
        doubles_up=up_routes and routes_with_more_rows(asked.up, routes, up_width),
        batch_invariant=call.batch_invariant,
        in_bf16=call.hidden.dtype == torch.bfloat16,
        hopper_merges=bool(asked.down.merged)
        and hopper_merges(call.w_down, call.up_extras, call.down_extras),
        hopper_clusters=asked.down.clustered
        and triton_has_clusters()
        and call.down_extras.bias is None,
    )
    return plan_layer(problem, config, call.device)
