"""The gradients of the staged ops. Their forward passes have checked the arguments."""

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.jit.training.topk_gradient import route_gradient
from moetune.kernels.launcher import launch
from moetune.kernels.training import sums
from moetune.kernels.training.activation import (
    Activation,
    RowGradients,
    RowWeights,
    launch_activation_gradient,
)
from moetune.spec.sizes import power_of_two


def topk_gradient(
    grad: Tensor, weights: Tensor, ids: Tensor, gating: Tensor, scoring: str, renormalize: bool
) -> Tensor:
    """That of the logits, from `grad`, that of the `weights` which `fused_topk` gave."""
    device, (tokens, experts), top_k = checks.tensor_device(gating), gating.shape, ids.shape[1]
    out = gating.new_empty(gating.shape)
    if tokens:
        with checks.on_device_of(gating):
            gating = checks.with_dense_rows(gating)
            launch(
                route_gradient, tokens,
                grad.contiguous(), weights.contiguous(), ids.contiguous(),
                gating, gating.stride(0), out,
                E=experts, TOP_K=top_k, SOFTMAX=scoring == "softmax", RENORMALIZE=bool(renormalize),
                BLOCK_E=power_of_two(experts), BLOCK_K=power_of_two(top_k),
                num_warps=1, **checks.dependent_launch(device),
            )  # fmt: skip
    return out


def silu_and_mul_gradient(grad: Tensor, x: Tensor) -> Tensor:
    device, out = checks.tensor_device(x), x.new_empty(x.shape)
    if out.numel():
        with checks.on_device_of(x):
            rows = grad.contiguous().view(-1, grad.shape[-1])
            into = RowGradients(out)
            launch_activation_gradient(rows, x.contiguous(), into, Activation("silu"), device)
    return out


def unpermute_rows_gradient(
    grad: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float, rows: int
) -> Tensor:
    """Several routes may name one row, so they are sorted by it and summed in that order."""
    device, out = checks.tensor_device(grad), grad.new_empty((rows, grad.shape[1]))
    if out.numel() == 0 or weights.numel() == 0:
        return out.zero_()
    with checks.on_device_of(grad):
        named, order = fwd_idx.flatten().sort(stable=True)
        bounds = torch.arange(rows + 1, dtype=named.dtype, device=named.device)
        offsets = torch.searchsorted(named, bounds, out_int32=True)
        routing = RowWeights(order, weights.contiguous(), float(scale))
        sums.group_sums(checks.with_dense_rows(grad), offsets, routing, out, device, tall=False)
    return out


def unpermute_weights_gradient(
    grad: Tensor, rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float
) -> Tensor:
    device, out = checks.tensor_device(grad), weights.new_empty(weights.shape)
    if out.numel() == 0 or rows.numel() == 0:
        return out.zero_()
    with checks.on_device_of(grad):
        grad, rows = checks.with_dense_rows(grad), checks.with_dense_rows(rows)
        sums.route_dots(grad, rows, (fwd_idx.contiguous(), None, 0), float(scale), out, device)
    return out
