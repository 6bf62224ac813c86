"""moetune's own kernels."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from moetune.kernels import grouped_mm, layer
from moetune.kernels.call import checked_call
from moetune.kernels.training.backward import Gradients, backward
from moetune.ops import GemmInputs, LayerInputs
from moetune.ops.experts_backward import BackwardInputs
from moetune.spec import Config, Shape
from moetune.targets.native.grouped_mm_rules import parse_gemm_config


def bind(shape: Shape, inputs: LayerInputs | GemmInputs, config: Config) -> Callable[..., Tensor]:
    if isinstance(inputs, BackwardInputs):
        return partial(_all_gradients, shape, inputs, config)
    if isinstance(inputs, GemmInputs):
        gemm = parse_gemm_config(config)
        return partial(grouped_mm.grouped_mm, inputs.a, inputs.b, inputs.offs, gemm)
    return partial(
        layer.fused_experts,
        inputs.hidden, inputs.w_up, inputs.w_down, inputs.topk_weights, inputs.topk_ids, config,
        activation=shape.activation, w_up_scale=inputs.w_up_scale, w_down_scale=inputs.w_down_scale,
        expert_map=inputs.expert_map, weights=shape.weights,
    )  # fmt: skip


def _all_gradients(shape: Shape, inputs: BackwardInputs, config: Config) -> Tensor:
    call = checked_call(
        inputs.hidden, inputs.w_up, inputs.w_down, inputs.topk_weights, inputs.topk_ids,
        activation=shape.activation, expert_map=inputs.expert_map,
    )  # fmt: skip
    whole, gradients = inputs.new_gradients(inputs.hidden.dtype)
    backward(call, inputs.grad, inputs.z, Gradients(*gradients), config)
    return whole
