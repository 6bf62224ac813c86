"""The scales of formats without blocks, in the shapes in which an engine's loaders leave them."""

from typing import TYPE_CHECKING

from moetune.ops import LayerInputs
from moetune.spec import Shape
from moetune.targets.engine.formats import scales_each_token
from moetune.weights import TENSOR_FP8

if TYPE_CHECKING:
    from torch import Tensor

# Most per-tensor checkpoints store a scale for each GEMM's input. With these, FP8 reaches 14 for
# the tuner's tokens, which are standard normal, and 224 after the activation.
_INPUT_SCALES = {"a1_scale": 1 / 32, "a2_scale": 1 / 2}


def scale_arguments(shape: Shape, inputs: LayerInputs) -> "dict[str, Tensor]":
    """By the names under which both engines take them."""
    assert inputs.w_up_scale is not None
    assert inputs.w_down_scale is not None
    scales = {"w1_scale": inputs.w_up_scale, "w2_scale": inputs.w_down_scale}
    if scales_each_token(shape):
        return {name: scale[..., None] for name, scale in scales.items()}
    if shape.weights is TENSOR_FP8:
        scales |= {name: inputs.w_up_scale.new_full((), x) for name, x in _INPUT_SCALES.items()}
    return scales
