"""The arguments of one call of the expert layer, checked."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.projection import NO_EXTRAS, Extras, checked_projection
from moetune.kernels.quantize import FP8, format_of
from moetune.kernels.schedule import Routes
from moetune.kernels.topk import Router
from moetune.spec import ACTIVATIONS, CLAMPED_SWIGLUS, Device, check_choice, is_gated
from moetune.weights import WeightFormat

_ACTIVATIONS = (*ACTIVATIONS, *CLAMPED_SWIGLUS)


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
    up_extras: Extras
    down_extras: Extras
    router: Router | None = None  # if given, the layer fills `topk_weights` and the ids itself
    batch_invariant: bool = False

    @property
    def ffn(self) -> int:
        return self.w_down.shape[2] * self.weights.per_element

    def output(self) -> Tensor:
        """Where the result goes."""
        return self.hidden.new_empty(self.hidden.shape) if self.out is None else self.out

    def made_batch_invariant(self) -> "LayerCall":
        """The same call, for a result that depends on neither the batch nor how it is stored."""
        router = self.router and self.router._replace(gating=checks.as_if_fresh(self.router.gating))
        hidden = checks.as_if_fresh(self.hidden)
        return self._replace(hidden=hidden, router=router, batch_invariant=True)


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
    weights: WeightFormat | None = None,
    up_extras: Extras = NO_EXTRAS,
    down_extras: Extras = NO_EXTRAS,
    router: Router | None = None,
    batch_invariant: bool = False,
) -> LayerCall:
    """The arguments of `moetune.fused_experts`, and of `Experts`. A bad one is refused by name.

    Unless `weights` names the format, the tensors say it. With a `router`, the routing tensors
    are those of its `new_routes`.
    """
    in_kernels = kernel_activation(activation, limit)
    gated = is_gated(activation)
    device = _check_weights(hidden, w_up, w_down, gated, weights)
    routes = Routes.checked(hidden, topk_ids, len(w_down), expert_map)
    checks.check_tensor("topk_weights", topk_weights, topk_ids.shape, checks.FLOATS, hidden)
    checks.check_number("scale", scale)
    if router is not None:
        shape = gating_shape(hidden, w_down, expert_map)
        checks.check_tensor("gating", router.gating, shape, checks.FLOATS, hidden)
    if out is not None:
        _check_out(out, hidden)
    weights = weights or format_of(w_down, w_down_scale)
    if weights.fp8_activations and device.capability < 89 and device is not checks.INTERPRETER:
        raise InputError(f"FP8 needs an NVIDIA GPU of sm_89 or newer, not {device.name}")
    # The down scales have settled the format, so a fault in them is reported first.
    w_down_scale, down_extras = checked_projection(
        "w_down", w_down, w_down_scale, down_extras, weights
    )
    w_up_scale, up_extras = checked_projection("w_gate_up", w_up, w_up_scale, up_extras, weights)
    call = LayerCall(
        checks.with_dense_rows(hidden),
        w_up,
        w_down,
        w_up_scale,
        w_down_scale,
        weights,
        topk_weights.contiguous(),
        routes,
        in_kernels,
        gated,
        None if scale == 1 else float(scale),
        out,
        device,
        up_extras,
        down_extras,
        router,
    )
    return call.made_batch_invariant() if batch_invariant else call


def gating_shape(hidden: Tensor, w_down: Tensor, expert_map: Tensor | None) -> tuple[int, ...]:
    """With more logits, the routes to the surplus experts would contribute zero without a word."""
    return *hidden.shape[:1], *(w_down if expert_map is None else expert_map).shape[:1]


def _check_weights(
    hidden: Tensor, w_up: Tensor, w_down: Tensor, gated: bool, weights: WeightFormat | None
) -> Device:
    per_element = weights.per_element if weights else 1
    # Packed weights are widened to the tokens' type, in tiles that are sized for 16 bits.
    token_dtypes = checks.SIXTEEN_BIT_FLOATS if per_element > 1 else checks.FLOATS
    checks.check_tensor("hidden", hidden, (None, None), token_dtypes)
    device = checks.tensor_device(hidden)
    stored = (getattr(torch, weights.storage_dtype),) if weights else (hidden.dtype, FP8)
    checks.check_tensor("w_down", w_down, (None, hidden.shape[1], None), stored, hidden)
    check_up_weights(w_up, w_down, gated, per_element)
    return device


def check_up_weights(w_up: Tensor, w_down: Tensor, gated: bool, per_element: int) -> None:
    """Refuse up weights that do not go with these down weights."""
    experts, width, ffn = w_down.shape
    ffn *= per_element
    up_shape = (experts, 2 * ffn if gated else ffn, width // per_element)
    checks.check_tensor("w_gate_up", w_up, up_shape, (w_down.dtype,), w_down)
    if width == 0 or ffn == 0:
        raise InputError(f"H and F must be at least 1, not {width} and {ffn}")
    if width % per_element:
        raise InputError(f"4-bit weights need an even H, not {width}")


def _check_out(out: Tensor, hidden: Tensor) -> None:
    checks.check_tensor("out", out, hidden.shape, (hidden.dtype,), hidden)
    # A scatter adds 16 bytes at a time.
    if not out.is_contiguous() or out.data_ptr() % 16:
        raise InputError("out must be contiguous, and begin at a multiple of 16 bytes")


def kernel_activation(activation: str, limit: float | None) -> str:
    """As jit/activation.py takes it."""
    check_choice("activation", activation, _ACTIVATIONS)
    if limit is None:
        limit = CLAMPED_SWIGLUS.get(activation)
    if limit is None:
        return activation.removesuffix("_no_mul")
    checks.check_number("limit", limit)
    if not 0 < limit < math.inf:
        raise InputError(f"limit must be above 0 and finite, not {limit}")
    if not is_gated(activation):
        raise InputError(f"limit is for gated experts, and {activation} has no gate")
    return f"{activation}:{float(limit)}"
