"""The ways in which an operator answers autograd, other than by a formula of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moetune.errors import MoetuneError

Gradients = tuple[Tensor | None, ...]


class NoGradientError(MoetuneError, NotImplementedError):
    """A gradient was asked of an op that has none."""


class Rule(NamedTuple):
    """The two functions of `torch.library.register_autograd`."""

    setup_context: Callable[[Any, tuple[Any, ...], Any], None]
    backward: Callable[..., Gradients]


def as_function(name: str, run: Callable[..., Any], rule: Rule) -> Any:
    """An autograd function, which costs much less host time than a registered operator."""

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        rule.setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(rule.backward)}
    return type(f"moetune_{name}", (torch.autograd.Function,), methods)


class TrainingForm(NamedTuple):
    """An op's other form, which keeps what its gradients need. Both take the op's arguments."""

    run: Callable[..., Tensor]
    has_float_weights: Callable[..., bool]  # if not, there is no such form


# torch.compile traces the backward pass whenever a weight requires grad, even if nobody runs it.
# Raising from inside an operator lets that trace succeed, and fails only a real backward pass.
@torch.library.custom_op("moetune::refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, why: str, size: list[int], dtype: torch.dtype) -> Tensor:
    raise NoGradientError(why)


@_refuse_gradient.register_fake
def _(grad: Tensor, why: str, size: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


def refusing(why: str) -> Rule:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, grad: Tensor | list[Tensor], *_: Any) -> Gradients:
        first = grad[0] if isinstance(grad, list) else grad
        return tuple(
            _refuse_gradient(first, why, *layout) if needed else None
            for needed, layout in zip(ctx.needs_input_grad, ctx.layouts, strict=False)
        )

    return Rule(remember, backward)


def recomputing(name: str, form: TrainingForm) -> Rule:
    """For a call that went straight to the inference operator, as an exported graph's does."""
    refusal = refusing(
        f"moetune.{name} has no gradient with quantised weights: "
        "train on bf16 or fp16 weights, or detach its inputs"
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.refuses = not form.has_float_weights(*inputs)
        if ctx.refuses:
            refusal.setup_context(ctx, inputs, output)
            return
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])
        ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]

    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if ctx.refuses:
            return refusal.backward(ctx, grad)
        needs, again = ctx.needs_input_grad, torch.is_grad_enabled()
        with torch.enable_grad():
            # Each view is a node of its own, so one tensor may be given as two arguments.
            args = [
                other if x is None else x.view_as(x)
                for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            wanted = [x for x, needed in zip(args, needs, strict=False) if needed]
            found = iter(
                torch.autograd.grad(
                    form.run(*args), wanted, grad, create_graph=again, allow_unused=True
                )
            )
        return tuple(next(found) if needed else None for needed in needs)

    return Rule(remember, backward)
