"""The expert layer's backward pass, with all four gradients wanted."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moetune.errors import InputError
from moetune.ops.base import Draws
from moetune.ops.experts import ExpertsOp, LayerInputs
from moetune.spec import BACKWARD_VARIANTS, EXPERTS_BACKWARD, BackwardShape, Key, Shape
from moetune.spec.sizes import cdiv

if TYPE_CHECKING:
    from torch import Tensor

_ALIGNMENT = 64  # values


@dataclass(frozen=True, kw_only=True)
class BackwardInputs(LayerInputs):
    """The forward pass's inputs, and what the backward pass is given besides."""

    grad: "Tensor"  # [T, H], of the layer's result
    z: "Tensor"  # [T * top_k, 2F or F]: the pre-activation, its routes in a stable sort by expert

    def new_gradients(self, dtype: Any) -> tuple["Tensor", list["Tensor"]]:
        """The op's one result, in rows of H, and the four gradients as views of it.

        Those are of the tokens, the up weights, the down weights and the routing weights.
        """
        width, routes = self.hidden.shape[1], self.topk_ids.numel()
        # The routing weights' lie before the tokens', so that no row has only one or two values.
        shapes = self.w_up.shape, self.w_down.shape, self.topk_ids.shape, self.hidden.shape
        sizes = [math.prod(shape) for shape in shapes]
        sizes.insert(3, -routes % _ALIGNMENT)
        whole = self.hidden.new_empty((cdiv(sum(sizes), width), width), dtype=dtype)
        w_up, w_down, weights, gap, hidden, rest = whole.view(-1).split(
            [*sizes, whole.numel() - sum(sizes)]
        )
        gap.zero_()
        rest.zero_()
        views = [x.view(s) for x, s in zip((w_up, w_down, weights, hidden), shapes, strict=True)]
        return whole, [views[3], *views[:3]]


class ExpertsBackwardOp(ExpertsOp):
    name = EXPERTS_BACKWARD
    variants = BACKWARD_VARIANTS
    default_tokens = (2048, 4096, 8192, 16384)

    def shape(self, key: Key) -> Shape:
        if key.hidden is None or key.top_k is None:
            raise InputError("a layer needs H and top-k")
        sizes = key.experts, key.top_k, key.hidden, key.ffn
        return BackwardShape(*sizes, key.dtype, key.activation, key.variant)

    def draw_inputs(self, shape: Shape, tokens: int, weights: Any, draws: Draws) -> BackwardInputs:
        """The pass is a function of z, whatever gave it, so that is drawn too."""
        return BackwardInputs(
            **vars(super().draw_inputs(shape, tokens, weights, draws)),
            grad=draws.normal(tokens, shape.hidden),
            z=draws.normal(tokens * shape.top_k, shape.up_width),
        )

    def reference(self, shape: Shape, inputs: LayerInputs) -> "Tensor":
        import torch

        from moetune.ops.reference import _activate

        assert isinstance(inputs, BackwardInputs)
        whole, (x_grad, up_grad, down_grad, weights_grad) = inputs.new_gradients(torch.float32)
        whole.zero_()
        ids, first = inputs.local_ids().flatten(), 0
        for expert in range(shape.experts):
            routes = (ids == expert).nonzero()[:, 0]
            tokens, rows = routes // shape.top_k, slice(first, first := first + len(routes))
            leaves = inputs.z[rows], inputs.w_down[expert], inputs.topk_weights.flatten()[routes]
            with torch.enable_grad():
                z, w_down, shares = (x.detach().float().requires_grad_() for x in leaves)
                out = _activate(z, shape.activation, None) @ w_down.T * shares[:, None]
            z_grad, down_grad[expert], weights_grad.view(-1)[routes] = torch.autograd.grad(
                out, (z, w_down, shares), inputs.grad[tokens].float()
            )
            up_grad[expert] = z_grad.T @ inputs.hidden[tokens].float()
            x_grad.index_add_(0, tokens, z_grad @ inputs.w_up[expert].float())
        return whole

    def flops(self, shape: Shape, tokens: int) -> int:
        return 2 * super().flops(shape, tokens)

    def moved_bytes(self, shape: Shape, tokens: int, active_experts: float) -> float:
        """Beyond the forward's: every expert's gradient, the result's, and the pre-activation."""
        values = shape.experts * shape.expert_weights + tokens * shape.hidden
        values += shape.local_routes(tokens) * shape.up_width
        return super().moved_bytes(shape, tokens, active_experts) + 2 * values
