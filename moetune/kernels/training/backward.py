"""The expert layer's backward pass. It launches only what the wanted gradients need.

With G the output's gradient times the down weights, a routing weight's gradient is the dot product
of G and the activated row. So the experts' outputs are never kept, and no GEMM is repeated.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.addressing import describable, hopper_reads
from moetune.kernels.call import LayerCall
from moetune.kernels.gemm import Gemm, launch_gemm
from moetune.kernels.permute import combine
from moetune.kernels.plan import runnable
from moetune.kernels.schedule import Tilings, new_tiling, sort_routes
from moetune.kernels.training import sums
from moetune.kernels.training.activation import (
    Activation,
    RowGradients,
    RowWeights,
    launch_through_activation,
    new_dots,
)
from moetune.kernels.training.outer import Outer, launch_outer
from moetune.spec import Config
from moetune.targets.native.backward_config import SORT, BackwardConfig, checked_backward_config
from moetune.targets.native.config import GemmConfig


class Gradients(NamedTuple):
    """Room for each gradient that is wanted. All but the weights' must be contiguous."""

    hidden: Tensor | None = None
    w_up: Tensor | None = None
    w_down: Tensor | None = None
    topk_weights: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def new_gradient(tensor: Tensor) -> Tensor:
    """Transposed weights get a transposed gradient, which autograd then need not copy."""
    if tensor.ndim == 3 and tensor.stride(1) == 1 and tensor.stride(2) != 1:
        return tensor.new_empty(tensor.mT.shape).mT
    return tensor.new_empty(tensor.shape)


def backward(call: LayerCall, grad: Tensor, z: Tensor, into: Gradients, config: Config) -> None:
    """Fill `into`, given the gradient of the call's result and what `forward` kept of it.

    The call's tokens are read only for the gradient of the up weights.
    """
    hidden, routes = call.hidden, call.routes.ids.numel()
    checks.check_tensor("the gradient", grad, hidden.shape, (hidden.dtype,), hidden)
    size = routes, call.w_up.shape[1]
    checks.check_tensor("the pre-activation", z, size, (hidden.dtype,), hidden)
    parsed = checked_backward_config(config, call.device, call.weights)
    if routes == 0:
        for gradient in into:
            if gradient is not None:
                gradient.zero_()
        return
    with checks.on_device_of(grad):
        # Any other layout, such as the broadcast one of a sum's gradient, would need slow kernels.
        _Backward(call, grad.contiguous(), into, parsed).run(z.contiguous())


def _runnable(config: GemmConfig, call: LayerCall, rows_fit: bool, b: Tensor) -> GemmConfig:
    serves = bool(config.specialized) and rows_fit and hopper_reads(b, b.dtype, gathers=False)
    return runnable(config, call.weights, serves)


class _Backward:
    def __init__(
        self, call: LayerCall, grad: Tensor, into: Gradients, config: BackwardConfig
    ) -> None:
        """Sorts the routes again. That is stable, so each gets the row that it had before."""
        self.call, self.grad, self.into, self.config = call, grad, into, config
        ids, experts = call.routes.ids, call.routes.experts
        self.count, self.top_k = ids.numel(), ids.shape[1]
        # The Hopper kernel's gathered steps have no mask, and its other rows are 16-byte pieces.
        gatherable = describable(grad) and grad.shape[1] % config.dact.block_k == 0
        self.dact = _runnable(config.dact, call, gatherable, call.w_down.mT)
        self.dx = _runnable(config.dx, call, call.w_up.shape[1] % 8 == 0, call.w_up.mT)
        self.position = ids.new_empty(self.count, dtype=torch.int32)
        self.order = torch.empty_like(self.position)
        self.tilings = Tilings(
            self.order,
            new_tiling(self.count, experts, self.dact, call.weights, ids),
            new_tiling(self.count, experts, self.dx, call.weights, ids),
        )
        self.offsets = ids.new_empty(experts + 1, dtype=torch.int32)
        totals = self.offsets.new_empty(experts), self.offsets.new_empty(experts), self.offsets
        sort_routes(
            call.routes, self.position, SORT, call.device, tilings=self.tilings, totals=totals
        )
        self.routing = RowWeights(
            self.order, call.topk_weights, 1.0 if call.scale is None else call.scale
        )

    def run(self, z: Tensor) -> None:
        call, into, device = self.call, self.into, self.call.device
        if into.down_bias is not None:
            sums.group_sums(self.grad, self.offsets, self.routing, into.down_bias, device, True)
        z_grad = self._through_down_weights(z)
        if z_grad is None:
            return
        if into.up_bias is not None:
            sums.group_sums(z_grad, self.offsets, RowWeights(), into.up_bias, device, True)
        if into.w_up is not None:
            outer = Outer(call.hidden, z_grad, into.w_up.mT, self.offsets, self.order, self.top_k)
            launch_outer(outer, self.config.dup, device)
        if into.hidden is not None:
            ones = torch.ones_like(call.topk_weights)  # z_grad has the routing weights already
            rows = z.new_empty((self.count, into.hidden.shape[1]))
            gemm = Gemm(z_grad, call.w_up.mT, rows, self.tilings.down.table, call.weights)
            launch_gemm(gemm, self.dx, device)
            combine(rows, self.position, ones, 1.0, into.hidden, device)

    def _through_down_weights(self, z: Tensor) -> Tensor | None:
        """The gradients of the down and the routing weights. Returns that of z, if it is needed."""
        call, into, size = self.call, self.into, (self.count, self.call.ffn)
        found = RowGradients(
            torch.empty_like(z) if _any(into.hidden, into.w_up, into.up_bias) else None,
            None if into.w_down is None else z.new_empty(size),
            None if into.topk_weights is None else new_dots(*size, z),
        )
        if not _any(*found):
            return None
        gemm = Gemm(
            self.grad, call.w_down.mT, z[:, : call.ffn], self.tilings.up.table, call.weights,
            self.top_k, self.order,
        )  # fmt: skip
        activation = Activation(call.activation, call.gated, call.up_extras.interleaved)
        fuse = bool(self.config.dact.fuse)
        launch_through_activation(
            gemm, self.dact, fuse, z, found, activation, self.routing, call.device
        )
        if found.dots is not None and into.topk_weights is not None:
            self._routing_gradient(found.dots, into.topk_weights)
        if found.weighted is not None and into.w_down is not None:
            outer = Outer(
                self.grad, found.weighted, into.w_down, self.offsets, self.order, self.top_k
            )
            launch_outer(outer, self.config.ddown, call.device)
        return found.z_grad

    def _routing_gradient(self, dots: Tensor, out: Tensor) -> None:
        call, bias, from_bias = self.call, self.call.down_extras.bias, None
        if bias is not None:
            from_bias = dots.new_empty(out.shape)
            sums.route_dots(self.grad, bias, call.routes.arguments, 1.0, from_bias, call.device)
        sums.sum_route_parts(dots, self.position, from_bias, self.routing.scale, out, call.device)


def _any(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)
