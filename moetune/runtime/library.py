"""Registration of operators with torch.library."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moetune.errors import InputError, MoetuneError
from moetune.runtime.autocast import autocast
from moetune.runtime.autograd_rules import (
    NoGradientError,
    Rule,
    TrainingForm,
    as_function,
    recomputing,
    refusing,
)

Args = ParamSpec("Args")
Result = TypeVar("Result")

# Any other type may be a tensor subclass that holds no memory of its own, such as DTensor.
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list})
_WIDENED: dict[Any, Any] = {
    float: int | float,
    bool: int | float,
    float | None: int | float | None,
    list[bool]: list,
}


def operator(
    name: str,
    fake: Callable[..., Any],
    gradient: Rule | TrainingForm | None = None,
    factors: tuple[int, ...] = (),
) -> Callable[[Callable[Args, Result]], Callable[Args, Result]]:
    """Register a function as `torch.ops.moetune.<name>`, with `fake` giving its output shapes.

    The decorated function takes positional arguments only. It skips torch's dispatcher, which
    costs as much host time as a kernel launch, unless something is watching the call. `factors`
    are the places of the arguments that autocast casts.
    """
    form = gradient if isinstance(gradient, TrainingForm) else None
    has_formula = isinstance(gradient, Rule)
    if isinstance(gradient, TrainingForm):
        gradient = recomputing(name, gradient)
    rule = gradient or refusing(f"moetune.{name} has no gradient")

    def register(run: Callable[..., Any]) -> Callable[Args, Result]:
        op = torch.library.custom_op(f"moetune::{name}", run, mutates_args=())
        op.register_fake(fake)
        op.register_autograd(rule.backward, setup_context=rule.setup_context)
        function = as_function(name, run, rule)

        def dispatch(*args: Any) -> Any:
            if form is not None and _wants_gradient(args) and form.has_float_weights(*args):
                return form.run(*args)
            if has_formula and not (torch.compiler.is_compiling() or _is_traced(args)):
                return function.apply(*args)
            return op(*args)

        def call(*args: Any) -> Any:
            if factors and torch._C._is_any_autocast_enabled():
                args = autocast(args, factors)
            if torch.compiler.is_compiling():
                return dispatch(*args)
            # A registered operator would drop a forward-mode tangent without a word.
            if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
                raise NoGradientError(f"moetune.{name} has no forward-mode gradient")
            try:
                return dispatch(*args) if _is_watched(args) else run(*args)
            except (AttributeError, TypeError, RuntimeError) as error:
                # The cause is sought only now, so that a good call pays nothing for it.
                if not isinstance(error, MoetuneError):
                    _name_the_cause(name, run, args)
                raise

        return cast(Callable[Args, Result], call)

    return register


def _wants_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


def _name_the_cause(name: str, run: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Raise a named error if these arguments explain why an operator failed."""
    for (parameter, kind), value in zip(get_type_hints(run).items(), args, strict=False):
        if not isinstance(value, _WIDENED.get(kind, kind)):
            wanted = (get_args(kind) or [kind])[0].__name__
            raise InputError(f"{parameter} must be of type {wanted}, not {type(value).__name__}")
        if isinstance(value, Tensor) and value.layout != torch.strided:
            raise InputError(f"{parameter} must be a dense tensor, not {value.layout}")
    if torch._C._are_functorch_transforms_active() and torch._C._any_requires_grad(*args):
        raise NoGradientError(
            f"moetune.{name} has no gradient under torch.func; use torch.autograd"
        )


def _has_tangent(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return forward_ad.unpack_dual(value).tangent is not None


def needs_operator(args: tuple[Any, ...]) -> bool:
    """Whether a call with these arguments has to go through torch's dispatcher."""
    return torch.compiler.is_compiling() or forward_ad._current_level >= 0 or _is_watched(args)


def _is_watched(args: tuple[Any, ...]) -> bool:
    """Whether autograd, a tracer or a tensor subclass has to see this call."""
    return _is_traced(args) or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))


def _is_traced(args: tuple[Any, ...]) -> bool:
    """Whether anything but autograd has to."""
    return bool(
        not _PLAIN_TYPES.issuperset(map(type, args))
        or args[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )
