"""The arguments of one call of the expert layer, checked."""

import math
from typing import NamedTuple

from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.quantize import FP8, check_scales, format_of
from moetune.kernels.schedule import Routes
from moetune.spec import ACTIVATIONS, Device, check_choice, is_gated
from moetune.weights import WeightFormat


class LayerCall(NamedTuple):
    hidden: Tensor  # each row contiguous
    w_up: Tensor
    w_down: Tensor
    w_up_scale: Tensor | None
    w_down_scale: Tensor | None
    weights: WeightFormat
    topk_weights: Tensor  # contiguous
    routes: Routes
    activation: str  # as the kernels take it: see jit/activation.py
    gated: bool
    scale: float | None  # None for 1, which spares the kernels a multiplication
    out: Tensor | None
    device: Device

    def output(self) -> Tensor:
        """Where the result goes."""
        return self.hidden.new_empty(self.hidden.shape) if self.out is None else self.out


def checked_call(
    hidden: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    expert_map: Tensor | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    scale: float = 1.0,
    out: Tensor | None = None,
) -> LayerCall:
    """The arguments are those of `moetune.fused_experts`. A bad one is refused by name."""
    check_choice("activation", activation, ACTIVATIONS)
    gated = is_gated(activation)
    device = _check_weights(hidden, w_up, w_down, gated)
    routes = Routes.checked(hidden, topk_ids, len(w_down), expert_map)
    checks.check_tensor("topk_weights", topk_weights, topk_ids.shape, checks.FLOATS, hidden)
    checks.check_number("scale", scale)
    if out is not None:
        _check_out(out, hidden)
    weights = format_of(w_down, w_down_scale)
    # The down scales have settled the format, so a fault in them is reported first.
    w_down_scale = check_scales("w_down_scale", w_down_scale, w_down, weights, device)
    return LayerCall(
        checks.with_dense_rows(hidden),
        w_up,
        w_down,
        check_scales("w_gate_up_scale", w_up_scale, w_up, weights, device),
        w_down_scale,
        weights,
        topk_weights.contiguous(),
        routes,
        _kernel_activation(activation, limit),
        gated,
        None if scale == 1 else float(scale),
        out,
        device,
    )


def _check_weights(hidden: Tensor, w_up: Tensor, w_down: Tensor, gated: bool) -> Device:
    checks.check_tensor("hidden", hidden, (None, None), checks.FLOATS)
    device = checks.tensor_device(hidden)
    width = hidden.shape[1]
    checks.check_tensor("w_down", w_down, (None, width, None), (hidden.dtype, FP8), hidden)
    experts, _, ffn = w_down.shape
    up_shape = (experts, 2 * ffn if gated else ffn, width)
    checks.check_tensor("w_gate_up", w_up, up_shape, (w_down.dtype,), hidden)
    if width == 0 or ffn == 0:
        raise InputError(f"H and F must be at least 1, not {width} and {ffn}")
    return device


def _check_out(out: Tensor, hidden: Tensor) -> None:
    checks.check_tensor("out", out, hidden.shape, (hidden.dtype,), hidden)
    # A scatter adds 16 bytes at a time.
    if not out.is_contiguous() or out.data_ptr() % 16:
        raise InputError("out must be contiguous, and begin at a multiple of 16 bytes")


def _kernel_activation(activation: str, limit: float | None) -> str:
    if limit is None:
        return activation.removesuffix("_no_mul")
    checks.check_number("limit", limit)
    if not 0 < limit < math.inf:
        raise InputError(f"limit must be above 0 and finite, not {limit}")
    if not is_gated(activation):
        raise InputError(f"limit is for gated experts, and {activation} has no gate")
    return f"{activation}:{float(limit)}"
