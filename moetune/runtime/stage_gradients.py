"""The autograd rules of `grouped_mm` and of the staged ops."""

from typing import Any

import torch
from torch import Tensor

from moetune.kernels.training import stages
from moetune.runtime.autograd_rules import Gradients, Rule
from moetune.runtime.library import operator

_ops = torch.ops.moetune


def _padded(ctx: Any, *gradients: Tensor | None) -> Gradients:
    """With None for each further argument."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def _keep_factors(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, offs, _ = inputs
    # Each factor serves only the other's gradient.
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, offs)
    ctx.b_is_transposed = b.ndim == 3 and b.stride(1) == 1


def _grouped_mm_backward(ctx: Any, grad: Tensor) -> Gradients:
    """Each of the four forms has its gradients among the others."""
    a, b, offs = ctx.saved_tensors
    a_grad = b_grad = None
    if ctx.needs_input_grad[0]:
        a_grad = _ops.grouped_mm(grad, b.mT, offs)
    if ctx.needs_input_grad[1]:
        if offs is None:  # as rows in equal groups, which spares a transposed copy
            offs = torch.arange(1, len(a) + 1, device=a.device) * a.shape[1]
            a, grad = a.flatten(0, 1), grad.flatten(0, 1)
        if ctx.b_is_transposed:  # in b's own layout, which autograd then need not copy
            b_grad = _ops.grouped_mm(grad.mT, a, offs).mT
        else:
            b_grad = _ops.grouped_mm(a.mT, grad, offs)
    return _padded(ctx, a_grad, b_grad)


GROUPED_MM = Rule(_keep_factors, _grouped_mm_backward)


@operator("fused_topk_backward", lambda grad, w, ids, gating, *_: gating.new_empty(gating.shape))
def _topk_gradient(
    grad: Tensor, weights: Tensor, ids: Tensor, gating: Tensor, scoring: str, renormalize: bool
) -> Tensor:
    return stages.topk_gradient(grad, weights, ids, gating, scoring, renormalize)


def _keep_choice(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*output, inputs[0])
    ctx.scoring = inputs[2:4]


def _topk_backward(ctx: Any, grad: Tensor, _: Any) -> Gradients:
    """The bias moves only the choice, so it has no gradient."""
    wanted = ctx.needs_input_grad[0]
    return _padded(ctx, _topk_gradient(grad, *ctx.saved_tensors, *ctx.scoring) if wanted else None)


FUSED_TOPK = Rule(_keep_choice, _topk_backward)


def _keep_positions(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(output[4])
    ctx.routes = inputs[1].shape


def _permute_backward(ctx: Any, grad: Tensor, *_: Any) -> Gradients:
    return _padded(ctx, _ops.unpermute(grad, *ctx.saved_tensors, grad.new_ones(ctx.routes)))


PERMUTE = Rule(_keep_positions, _permute_backward)


@operator(
    "unpermute_rows_backward", lambda grad, i, w, scale, rows: grad.new_empty((rows, grad.shape[1]))
)
def _rows_gradient(
    grad: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float, rows: int
) -> Tensor:
    return stages.unpermute_rows_gradient(grad, fwd_idx, weights, scale, rows)


@operator("unpermute_weights_backward", lambda grad, rows, i, w, scale: w.new_empty(w.shape))
def _weights_gradient(
    grad: Tensor, rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float
) -> Tensor:
    return stages.unpermute_weights_gradient(grad, rows, fwd_idx, weights, scale)


def _keep_routes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    rows, fwd_idx, weights, ctx.scale = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, fwd_idx, weights)
    ctx.row_count = rows.shape[0]


def _unpermute_backward(ctx: Any, grad: Tensor) -> Gradients:
    (rows, fwd_idx, weights), needs = ctx.saved_tensors, ctx.needs_input_grad
    return _padded(
        ctx,
        _rows_gradient(grad, fwd_idx, weights, ctx.scale, ctx.row_count) if needs[0] else None,
        None,
        _weights_gradient(grad, rows, fwd_idx, weights, ctx.scale) if needs[2] else None,
    )


UNPERMUTE = Rule(_keep_routes, _unpermute_backward)


@operator("silu_and_mul_backward", lambda grad, x: x.new_empty(x.shape))
def _swiglu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return stages.silu_and_mul_gradient(grad, x)


SILU_AND_MUL = Rule(
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, grad: (_swiglu_gradient(grad, *ctx.saved_tensors),),
)
