"""moetune's own kernels."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks, grouped_mm, layer
from moetune.kernels.grouped_mm_rules import parse_gemm_config
from moetune.kernels.revision import native_revision
from moetune.rules import rules_for
from moetune.spec import FP8_BLOCK, Config, Shape
from moetune.tuner.targets.base import GemmInputs, LayerInputs

kernel_revision = native_revision


def check_shape(shape: Shape) -> None:
    if shape.dtype == "fp8_block" and (shape.hidden % FP8_BLOCK or shape.ffn % FP8_BLOCK):
        raise InputError(
            f"the native block FP8 kernels need H and F to be multiples of {FP8_BLOCK}, "
            f"not {shape.hidden} and {shape.ffn}"
        )


def default_config(shape: Shape, tokens: int) -> Config:
    return rules_for("native", shape.op).default_config(checks.current_device(), shape, tokens)


def bind(shape: Shape, inputs: LayerInputs | GemmInputs, config: Config) -> Callable[[], Tensor]:
    if isinstance(inputs, GemmInputs):
        gemm = parse_gemm_config(config)
        return partial(grouped_mm.grouped_mm, inputs.a, inputs.b, inputs.offs, gemm)
    return partial(
        layer.fused_experts,
        inputs.hidden, inputs.w_up, inputs.w_down, inputs.topk_weights, inputs.topk_ids, config,
        activation=shape.activation, w_up_scale=inputs.w_up_scale, w_down_scale=inputs.w_down_scale,
    )  # fmt: skip
