"""Registration of forward-only operators with torch.library."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moetune.errors import InputError, MoetuneError

Args = ParamSpec("Args")
Result = TypeVar("Result")

# Any other type may be a tensor subclass that holds no memory of its own, such as DTensor.
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str})
_WIDENED = {float: int | float, bool: int | float, float | None: int | float | None}


class NoGradientError(MoetuneError, NotImplementedError):
    """A gradient was asked of an op that has none."""

    @classmethod
    def of(cls, op: str) -> "NoGradientError":
        return cls(
            f"moetune.{op} is forward-only and has no gradient: "
            "train with another implementation, or detach its inputs"
        )


# torch.compile traces the backward pass whenever a weight requires grad, even if nobody runs it.
# Raising from inside an operator lets that trace succeed, and fails only a real backward pass.
@torch.library.custom_op("moetune::refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, op: str, size: list[int], dtype: torch.dtype) -> Tensor:
    raise NoGradientError.of(op)


@_refuse_gradient.register_fake
def _(grad: Tensor, op: str, size: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


def forward_only(
    name: str, fake: Callable[..., Any]
) -> Callable[[Callable[Args, Result]], Callable[Args, Result]]:
    """Register a function as `torch.ops.moetune.<name>`, with `fake` giving its output shapes.

    The decorated function takes positional arguments only. It skips torch's dispatcher, which
    costs as much host time as a kernel launch, unless something is watching the call.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        return tuple(
            _refuse_gradient(grad, name, *layout) if needed else None
            for needed, layout in zip(ctx.needs_input_grad, ctx.layouts, strict=False)
        )

    def register(run: Callable[..., Any]) -> Callable[Args, Result]:
        op = torch.library.custom_op(f"moetune::{name}", run, mutates_args=())
        op.register_fake(fake)
        op.register_autograd(backward, setup_context=remember)

        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                return op(*args)
            # A registered operator would drop a forward-mode tangent without a word.
            if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
                raise NoGradientError.of(name)
            try:
                return op(*args) if _is_watched(args) else run(*args)
            except (AttributeError, TypeError, RuntimeError) as error:
                # The cause is sought only now, so that a good call pays nothing for it.
                if not isinstance(error, MoetuneError):
                    _name_the_cause(name, run, args)
                raise

        return cast(Callable[Args, Result], call)

    return register


def _name_the_cause(name: str, run: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Raise a named error if these arguments explain why an operator failed."""
    for (parameter, kind), value in zip(get_type_hints(run).items(), args, strict=False):
        if not isinstance(value, _WIDENED.get(kind, kind)):
            wanted = (get_args(kind) or [kind])[0].__name__
            raise InputError(f"{parameter} must be of type {wanted}, not {type(value).__name__}")
        if isinstance(value, Tensor) and value.layout != torch.strided:
            raise InputError(f"{parameter} must be a dense tensor, not {value.layout}")
    if torch._C._are_functorch_transforms_active() and torch._C._any_requires_grad(*args):
        raise NoGradientError.of(name)


def _has_tangent(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return forward_ad.unpack_dual(value).tangent is not None


def needs_operator(args: tuple[Any, ...]) -> bool:
    """Whether a call with these arguments has to go through torch's dispatcher."""
    return torch.compiler.is_compiling() or forward_ad._current_level >= 0 or _is_watched(args)


def _is_watched(args: tuple[Any, ...]) -> bool:
    """Whether autograd, a tracer or a tensor subclass has to see this call."""
    return bool(
        not _PLAIN_TYPES.issuperset(map(type, args))
        or args[0].is_meta
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )
