"""`MOETUNE_PLUGIN=kernels`: our kernels in place of SGLang's Triton layer."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.utils.aiter import use_aiter
from torch import Tensor

from moetune.errors import InputError, MoetuneError
from moetune.integrations.sglang import server
from moetune.integrations.sglang.call import ExpertsCall
from moetune.integrations.sglang.verdicts import Verdicts
from moetune.kernels.projection import NO_EXTRAS, Extras
from moetune.runtime import operators, prepare
from moetune.weights import CHANNEL_FP8, MXFP4, WeightFormat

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
        elif refusal := why_inexact(call) or self._warm_up_once(call, weights):
            reason = refusal
        else:
            self.verdicts.note(call.w2, True, weights.name)
            return _run(call, weights)
        if weights is MXFP4:
            raise MoetuneError(
                f"moetune kept an MXFP4 layer packed, and now cannot run it: {reason}. "
                "Unset MOETUNE_PLUGIN"
            )
        self.verdicts.note(call.w2, False, reason)
        return original(*args, **kwargs)

    def _warm_up_once(self, call: ExpertsCall, weights: WeightFormat) -> str | None:
        """Compile for every batch size. Gives the reason if our kernels refuse the layer."""
        ids, w_down = call.topk_ids, call.w2
        form = ids.shape[1], ids.dtype, call.topk_weights.dtype, server.is_batch_invariant()
        layer = w_down.data_ptr(), w_down.shape, *form
        if layer not in self._refusals:
            tensors = call.hidden_states, call.w1, w_down, call.topk_weights, ids
            tokens = range(1, server.token_limit() + 1)
            try:
                prepare.warm_up_like(tokens, *tensors, **_options(call, weights))
                self._refusals[layer] = None
            except InputError as error:
                self._refusals[layer] = str(error)
        return self._refusals[layer]


def why_inexact(call: ExpertsCall) -> str | None:
    return (
        server.why_kernel_is_fixed()
        or _why_other_experts(call)
        or _why_other_input(call)
        or _why_other_result(call)
    )


def _why_other_experts(call: ExpertsCall) -> str | None:
    if call.activation_and_limit() is None:
        return f"its activation is {call.describe_activation()}"
    if call.w1_zp is not None or call.w2_zp is not None:
        return "its zero points are packed two to a byte"
    if call.fuse_swiglu_interleaved or (call.rows_alternate() and call.w1_scale is not None):
        return "its gate and up rows are interleaved"
    return None


def _why_other_input(call: ExpertsCall) -> str | None:
    if call.a1_q is not None:
        return "its input is quantised already"
    if call.a1_scale is not None or call.a2_scale is not None:
        return "its activations have fixed scales"
    if call.apply_router_weight_on_input and call.topk_ids.shape[1] != 1:
        return "router weights apply to the input, and top-k is above 1"
    if call.apply_router_weight_on_input and call.b1 is not None:
        return "router weights apply to the input, and to its biases"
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
    tensors = hidden, call.w1, call.w2, route_weights, call.topk_ids
    return operators.run_layer(*tensors, config=None, out=out, **_options(call, weights))


def _options(call: ExpertsCall, weights: WeightFormat) -> dict[str, Any]:
    activation = call.activation_and_limit()
    assert activation is not None
    return {
        "weights": weights,
        "activation": activation[0],
        "limit": activation[1],
        "expert_map": None,
        "up_extras": _extras(call.b1, call.rows_alternate()),
        "down_extras": _extras(call.b2, False),
        "scale": 1.0 if call.routed_scaling_factor is None else call.routed_scaling_factor,
        "ep_size": server.ep_size(call),
        "batch_invariant": server.is_batch_invariant(),
        "w_gate_up_scale": _our_scales(call.w1_scale, call.block_shape, weights),
        "w_down_scale": _our_scales(call.w2_scale, call.down_block_shape(), weights),
    }


def _extras(bias: Tensor | None, alternating: bool) -> Extras:
    return (
        Extras(bias=bias, interleaved=alternating) if alternating or bias is not None else NO_EXTRAS
    )


def _our_scales(
    scales: Tensor | None, block: list[int] | None, weights: WeightFormat
) -> Tensor | None:
    if scales is not None and weights is CHANNEL_FP8:
        return scales.flatten(1)  # some methods keep them as [E, N, 1]
    return _in_square_blocks(scales, block, weights) if weights.activation_group else scales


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
