"""`MOETUNE_PLUGIN=kernels`: our kernels in place of SGLang's Triton layer."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.utils.aiter import use_aiter
from torch import Tensor

from moetune.errors import InputError
from moetune.integrations.sglang import server
from moetune.integrations.sglang.call import ExpertsCall
from moetune.integrations.sglang.verdicts import Verdicts
from moetune.runtime import ops, prepare
from moetune.weights import WeightFormat

_OUT_ALIGNMENT_BYTES = 16


class KernelsHook:
    """Runs a call with our kernels if they compute the same, and otherwise hands it back."""

    def __init__(self) -> None:
        self.verdicts = Verdicts("our kernels")
        self._refusals: dict[tuple[object, ...], str | None] = {}  # of the layers warmed up

    def __call__(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        call = ExpertsCall(*args, **kwargs)
        weights = call.weight_format()
        if weights is None:
            reason = f"its format is {call.describe_format()}"
        elif refusal := _why_inexact(call) or self._warm_up_once(call, weights):
            reason = refusal
        else:
            self.verdicts.note(call.w2, True, weights.name)
            return _run(call, weights)
        self.verdicts.note(call.w2, False, reason)
        return original(*args, **kwargs)

    def _warm_up_once(self, call: ExpertsCall, weights: WeightFormat) -> str | None:
        """Compile for every batch size. Gives the reason if our kernels refuse the layer."""
        ids, w_down = call.topk_ids, call.w2
        layer = w_down.data_ptr(), w_down.shape, ids.shape[1], ids.dtype, call.topk_weights.dtype
        if layer not in self._refusals:
            tensors = call.hidden_states, call.w1, w_down, call.topk_weights, ids
            tokens = range(1, server.token_limit() + 1)
            try:
                prepare.warm_up_like(tokens, *tensors, **_options(call, weights))
                self._refusals[layer] = None
            except InputError as error:
                self._refusals[layer] = str(error)
        return self._refusals[layer]


def _why_inexact(call: ExpertsCall) -> str | None:
    return (
        server.why_kernel_is_fixed()
        or _why_other_experts(call)
        or _why_other_input(call)
        or _why_other_result(call)
    )


def _why_other_experts(call: ExpertsCall) -> str | None:
    activation = call.activation_name()
    # `gemm1_limit` is not our limit: it cuts off the activated gate, or belongs to gpt-oss's form.
    if (
        activation is None
        or call.gemm1_alpha is not None
        or call.gemm1_limit is not None
        or (call.swiglu_limit is not None and activation != "silu")
    ):
        return f"its activation is {call.describe_activation()}"
    if call.b1 is not None or call.b2 is not None:
        return "the experts have biases"
    if call.w1_zp is not None or call.w2_zp is not None:
        return "the weights have zero points"
    if call.fuse_swiglu_interleaved:
        return "its gate and up rows are interleaved"
    return None


def _why_other_input(call: ExpertsCall) -> str | None:
    if call.a1_q is not None:
        return "its input is quantised already"
    if call.a1_scale is not None or call.a2_scale is not None:
        return "its activations have fixed scales"
    if call.apply_router_weight_on_input and call.topk_ids.shape[1] != 1:
        return "router weights apply to the input, and top-k is above 1"
    hidden = call.hidden_states
    if not hidden.is_contiguous() or hidden.data_ptr() % _OUT_ALIGNMENT_BYTES:
        return f"its input is not contiguous from a multiple of {_OUT_ALIGNMENT_BYTES} bytes"
    return None


def _why_other_result(call: ExpertsCall) -> str | None:
    if call.no_combine or call.defer_sum:
        return "the model sums the experts' results itself"
    # Every other GPU branch of SGLang's sum multiplies by the factor.
    if call.routed_scaling_factor not in (None, 1) and use_aiter():
        return "under AITER, SGLang applies the routed scale at only some top-k"
    return None


def _run(call: ExpertsCall, weights: WeightFormat) -> Tensor:
    hidden, route_weights, out = call.hidden_states, call.topk_weights, server.output_for(call)
    if call.apply_router_weight_on_input:
        # SGLang weights the up GEMM's result. With one route, weighting the token is the same.
        hidden = torch.mul(hidden, route_weights, out=out)
        route_weights = torch.ones_like(route_weights)
    options = _options(call, weights)
    return ops.fused_experts(
        hidden, call.w1, call.w2, route_weights, call.topk_ids, out=out, **options
    )


def _options(call: ExpertsCall, weights: WeightFormat) -> dict[str, Any]:
    return {
        "activation": call.activation_name(),
        "limit": call.swiglu_limit,
        "scale": 1.0 if call.routed_scaling_factor is None else call.routed_scaling_factor,
        "ep_size": server.ep_size(call),
        "w_gate_up_scale": _in_square_blocks(call.w1_scale, call.block_shape, weights),
        "w_down_scale": _in_square_blocks(call.w2_scale, call.down_block_shape(), weights),
    }


def _in_square_blocks(
    scales: Tensor | None, block: list[int] | None, weights: WeightFormat
) -> Tensor | None:
    """The scales of oblong blocks, repeated onto the format's own blocks.

    This is done at each call, since SGLang changes scales in place when it moves experts between
    ranks or updates the weights.
    """
    if scales is None or not block or weights.scale_block is None:
        return scales
    for axis, (given, wanted) in enumerate(zip(block, weights.scale_block, strict=True), start=1):
        if given != wanted:
            scales = scales.repeat_interleave(given // wanted, axis)
    return scales
