"""The expert layer under autograd: `torch.ops.moetune.experts_forward` and `experts_backward`.

Only tensors pass between the two, so weights may move meanwhile, as FSDP's do.
"""

from typing import Any

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels.call import LayerCall, checked_call
from moetune.kernels.layer import run_call
from moetune.kernels.projection import NO_EXTRAS, Extras
from moetune.kernels.training.backward import Gradients, backward, new_gradient
from moetune.kernels.training.forward import forward
from moetune.runtime import active, recording
from moetune.runtime.autograd_rules import Rule
from moetune.runtime.config_text import parse_config_text
from moetune.runtime.library import operator

_DIFFERENTIABLE = len(Gradients._fields)  # the first arguments, in the order of those fields


def _checked(
    hidden: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, topk_ids: Tensor,
    expert_map: Tensor | None, activation: str, limit: float | None, interleaved: bool,
    scale: float,
) -> LayerCall:  # fmt: skip
    call = checked_call(
        hidden, w_gate_up, w_down, topk_weights, topk_ids,
        activation=activation, limit=limit, expert_map=expert_map, scale=scale,
        up_extras=Extras(bias=gate_up_bias, interleaved=interleaved),
        down_extras=NO_EXTRAS if down_bias is None else Extras(bias=down_bias),
    )  # fmt: skip
    if interleaved and not call.gated:
        raise InputError(f"{activation} has no gate, so its weights cannot be interleaved")
    return call


def _fake_backward(grad: Tensor, z: Tensor, wanted: list[bool], *layer: Any) -> list[Tensor]:
    inputs = grad, *layer[1:_DIFFERENTIABLE]
    return [new_gradient(x) for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


@operator("experts_backward", _fake_backward)
def experts_backward(
    grad: Tensor, z: Tensor, wanted: list[bool],
    hidden: Tensor | None, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, topk_ids: Tensor,
    expert_map: Tensor | None, activation: str, limit: float | None, interleaved: bool,
    scale: float, ep_size: int | None, config: str | None,
) -> list[Tensor]:  # fmt: skip
    """The `wanted` gradients, of the six arguments from `hidden` on."""
    grad = grad.contiguous()
    if hidden is None and wanted[1]:
        raise InputError("the gradient of w_gate_up needs hidden")
    tokens = grad if hidden is None else hidden
    inputs = tokens, w_gate_up, w_down, topk_weights, gate_up_bias, down_bias
    call = _checked(*inputs, topk_ids, expert_map, activation, limit, interleaved, scale)
    if config is None:
        ranks = active.ranks_of(w_down, expert_map, ep_size)
        chosen = active.current().backward_config_for(w_down, topk_ids.shape, activation, ranks)
    else:
        chosen = parse_config_text(config)
    found = [
        new_gradient(x) if is_wanted and x is not None else None
        for x, is_wanted in zip(inputs, wanted, strict=True)
    ]
    backward(call, grad, z, Gradients(*found), chosen)
    return [gradient for gradient in found if gradient is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    hidden, w_gate_up, *others = inputs[:8]
    ctx.save_for_backward(
        output[1], hidden if w_gate_up.requires_grad else None, w_gate_up, *others
    )
    ctx.options = inputs[8:-1]  # the config is the forward pass's alone
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient for z with zeros


def _backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(needs)
    z, *tensors = ctx.saved_tensors
    layer: list[Any] = [*tensors, *ctx.options, None]
    found = iter(experts_backward(grad, z, list(needs[:_DIFFERENTIABLE]), *layer))
    return tuple(next(found) if needed else None for needed in needs)


def _fake_forward(hidden: Tensor, w_gate_up: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    routes = others[1].numel()
    return hidden.new_empty(hidden.shape), hidden.new_empty((routes, w_gate_up.shape[1]))


@operator("experts_forward", _fake_forward, Rule(_keep, _backward))
def experts_forward(
    hidden: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, topk_ids: Tensor,
    expert_map: Tensor | None, activation: str, limit: float | None, interleaved: bool,
    scale: float, ep_size: int | None, config: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The layer's result, and the pre-activation for `experts_backward`."""
    call = _checked(
        hidden, w_gate_up, w_down, topk_weights, gate_up_bias, down_bias, topk_ids,
        expert_map, activation, limit, interleaved, scale,
    )  # fmt: skip
    if config is None:
        ranks = active.ranks_of(w_down, expert_map, ep_size)
        chosen = active.current().config_for(w_down, topk_ids.shape, activation, None, ranks)
    else:
        chosen = parse_config_text(config)
    out, z = forward(call, chosen)
    if active.is_batch_invariant():
        # Training's kernels round the pre-activation. RL wants the bits that inference gave.
        out = run_call(call.made_batch_invariant(), chosen)
    if recording.recorder is not None:
        recording.recorder.record(hidden, w_down, topk_ids, expert_map)
    return out, z


def are_floats(w_down: Tensor, *quantization: Tensor | None) -> bool:
    """Whether the weights are plain floats, with no scale or zero point beside them."""
    is_float = w_down.dtype in (torch.bfloat16, torch.float16, torch.float32)
    return is_float and all(one is None for one in quantization)
