"""The computations that are tuned, one to a file. The functions that users call are `runtime`'s."""

from collections.abc import Mapping
from typing import Any

from moetune.errors import InputError
from moetune.ops.base import Draws, Op
from moetune.ops.experts import ExpertsOp, LayerInputs
from moetune.ops.experts_backward import ExpertsBackwardOp
from moetune.ops.grouped_mm import GemmInputs, GroupedMmOp
from moetune.spec import Key, Shape, check_choice

__all__ = ["OPS", "Draws", "GemmInputs", "LayerInputs", "Op", "find_shape", "get_op", "shape_of"]

OPS: Mapping[str, Op[Any]] = {
    op.name: op for op in (ExpertsOp(), GroupedMmOp(), ExpertsBackwardOp())
}


def get_op(name: str) -> Op[Any]:
    check_choice("op", name, OPS)
    return OPS[name]


def shape_of(key: Key) -> Shape:
    """The problem that a key names. For a key that names none, the error says what is wrong."""
    return get_op(key.op).shape(key)


def find_shape(key: Key) -> Shape | None:
    """As `shape_of`, but None for an engine's own row and for values of a later release."""
    try:
        return shape_of(key)
    except InputError:
        return None
