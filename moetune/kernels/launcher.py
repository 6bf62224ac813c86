"""Launches a kernel, and repeats a launch without Triton's search for its binary.

That search costs more host time than the launch, and a layer has up to seven launches.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moetune.kernels.triton_api import launches_unhooked

# Fused multiply-adds are faster and round less. Triton 3.10 stops making them by default.
FLOAT_OPTIONS = {"enable_fp_fusion": True}

_MEMO_LIMIT = 2**14
_PLAIN = (int, float, type(None))
_ALIGNMENT = 128  # finer than any that Triton compiles for

# What a launch looked like -> its binary, and the values of the parameters passed by name.
_memo: dict[tuple[object, ...], tuple[Any, list[object]]] = {}


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    named: dict[str, Any]


_listed: ContextVar[list[Launch] | None] = ContextVar("listed launches", default=None)


@contextmanager
def listing_launches() -> Iterator[list[Launch]]:
    """Within this, this thread's launches are listed and not made."""
    launches: list[Launch] = []
    token = _listed.set(launches)
    try:
        yield launches
    finally:
        _listed.reset(token)


def _likeness(argument: Any) -> object:
    """Equal for arguments that get one binary."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % _ALIGNMENT
    if isinstance(argument, int):  # a subclass, such as bool
        return type(argument), argument
    return argument.base.dtype, *argument.block_shape  # a tensor descriptor


def _may_repeat(kernel: object) -> bool:
    """Not in the interpreter, nor while a tuner watches launches, nor on ROCm, where a binary
    also depends on a tensor's size.
    """
    return launches_unhooked(kernel) and not torch.version.hip


def launch(kernel: Any, programs: int, *arguments: Any, **named: Any) -> None:
    """As `kernel[(programs,)](...)`. Only constants and launch options may be passed by name."""
    if (listed := _listed.get()) is not None:
        listed.append(Launch(kernel, arguments, named | FLOAT_OPTIONS))
        return
    if not _may_repeat(kernel):
        kernel[(programs,)](*arguments, **named, **FLOAT_OPTIONS)
        return
    key = (
        id(kernel), torch.cuda.current_device(), *named.items(),
        *[one if type(one) in _PLAIN else _likeness(one) for one in arguments],
    )  # fmt: skip
    if found := _memo.get(key):
        found[0][programs, 1, 1](*arguments, *found[1])
        return
    if len(_memo) >= _MEMO_LIMIT:
        _memo.clear()
    binary = kernel[(programs,)](*arguments, **named, **FLOAT_OPTIONS)
    _memo[key] = binary, [named[name] for name in kernel.arg_names[len(arguments) :]]
