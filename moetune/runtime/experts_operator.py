"""`torch.ops.moetune.experts`: the expert layer in any format, with biases. `Experts` calls it."""

from typing import Any

from torch import Tensor

from moetune.kernels.projection import Extras
from moetune.runtime.autograd_rules import TrainingForm
from moetune.runtime.library import needs_operator, operator
from moetune.runtime.operators import copy_into, like_hidden, run_layer
from moetune.runtime.training import are_floats, experts_forward
from moetune.weights import weight_format

# The layer's own tensors, in the order of the operator's arguments.
TENSORS = (
    "w_gate_up", "w_down", "gate_up_scale", "down_scale",
    "gate_up_zero", "gate_up_global_scale", "gate_up_bias",
    "down_zero", "down_global_scale", "down_bias",
)  # fmt: skip


def _run(out: Tensor | None, *args: Any) -> Tensor:
    hidden, topk_weights, topk_ids, w_gate_up, w_down, up_scale, down_scale = args[:7]
    up_extras, down_extras = args[7:10], args[10:13]
    quantized_as, activation, limit, interleaved, expert_map, scale, ep_size, config = args[13:]
    return run_layer(
        hidden, w_gate_up, w_down, topk_weights, topk_ids, activation, expert_map,
        up_scale, down_scale, config, limit, scale, ep_size, out,
        weights=None if quantized_as is None else weight_format(quantized_as),
        up_extras=Extras(*up_extras)._replace(interleaved=interleaved),
        down_extras=Extras(*down_extras),
    )  # fmt: skip


def _has_float_weights(*args: Any) -> bool:
    return args[13] is None and are_floats(*args[4:9], *args[10:12])


def _train(*args: Any) -> Tensor:
    hidden, topk_weights, topk_ids, w_gate_up, w_down = args[:5]
    activation, limit, interleaved, expert_map, scale, ep_size, config = args[14:]
    return experts_forward(
        hidden, w_gate_up, w_down, topk_weights, args[9], args[12], topk_ids,
        expert_map, activation, limit, interleaved, scale, ep_size, config,
    )[0]  # fmt: skip


@operator("experts", like_hidden, TrainingForm(_train, _has_float_weights), factors=(0, 3, 4))
def experts(
    hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, w_gate_up: Tensor, w_down: Tensor,
    gate_up_scale: Tensor | None, down_scale: Tensor | None,
    gate_up_zero: Tensor | None, gate_up_global_scale: Tensor | None, gate_up_bias: Tensor | None,
    down_zero: Tensor | None, down_global_scale: Tensor | None, down_bias: Tensor | None,
    quantized_as: str | None, activation: str, limit: float | None, interleaved: bool,
    expert_map: Tensor | None, scale: float, ep_size: int | None, config: str | None,
) -> Tensor:  # fmt: skip
    return _run(
        None, hidden, topk_weights, topk_ids, w_gate_up, w_down, gate_up_scale, down_scale,
        gate_up_zero, gate_up_global_scale, gate_up_bias, down_zero, down_global_scale, down_bias,
        quantized_as, activation, limit, interleaved, expert_map, scale, ep_size, config,
    )  # fmt: skip


def experts_into(out: Tensor | None, *args: Any) -> Tensor:
    """`experts`, with the kernels writing into `out` if it is given."""
    if out is None:
        return experts(*args)
    if needs_operator((*args, out)):
        return copy_into(out, experts(*args))
    return _run(out, *args)
