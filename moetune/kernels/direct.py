"""Launches the kernels that multiply each route on its own."""

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.call import LayerCall
from moetune.kernels.jit.direct import direct_down, direct_up
from moetune.kernels.jit.direct_routing import direct_up_routing
from moetune.kernels.launcher import launch
from moetune.kernels.projection import Extras
from moetune.kernels.triton_api import widening_down_kernel
from moetune.spec.sizes import cdiv, power_of_two
from moetune.targets.native.config import GemmConfig

_MAX_SLOTS = 8  # routes of one token that a program multiplies side by side
_RUN_BYTES = 16  # in which the Hopper kernel counts strides


def _has_aligned_words(packed: Tensor) -> bool:
    *outer, inner = packed.stride()
    return inner == 1 and not any(offset % 4 for offset in (packed.data_ptr(), *outer))


def _settings(
    call: LayerCall, weights: Tensor, extras: Extras, config: GemmConfig
) -> dict[str, int | str]:
    experts, _, elements = weights.shape
    depth = elements * call.weights.per_element
    return {
        **extras.constants(call.weights),
        "WORDS": bool(call.weights.code) and _has_aligned_words(weights),
        "E": experts,
        "K": depth,
        "TOP_K": call.routes.ids.shape[1],
        "BLOCK_K": min(config.block_k, max(power_of_two(depth), 16)),
        "SIDE": call.weights.activation_group or 0,
        "num_warps": config.warps,
        "num_stages": 1,
        **checks.dependent_launch(call.device),
    }


def launch_up(call: LayerCall, position: Tensor | None, config: GemmConfig) -> Tensor:
    """The activated rows [routes, F]: at `position`, or with none in the order of the routes."""
    hidden, routes, weights, extras = call.hidden, call.routes, call.w_up, call.up_extras
    count, ffn, width = routes.ids.numel(), call.ffn, config.width(call.gated)
    out = hidden.new_empty((count, ffn))
    launch(
        direct_up, count * cdiv(ffn, width),
        hidden, weights, out, call.w_up_scale, *extras.tensors, position, *routes.arguments, count,
        hidden.stride(0), *weights.stride(),
        N=ffn, ACTIVATION=call.activation, GATED=call.gated, WIDTH=width,
        INTERLEAVED=extras.interleaved, **_settings(call, weights, extras, config),
    )  # fmt: skip
    return out


def launch_up_routing(call: LayerCall, config: GemmConfig) -> Tensor:
    """As `launch_up` with no `position`. It also writes the call's routing weights and ids."""
    hidden, router, weights, extras = call.hidden, call.router, call.w_up, call.up_extras
    assert router is not None
    (tokens, choices), ffn, width = router.gating.shape, call.ffn, config.width(call.gated)
    count = tokens * router.top_k
    out = hidden.new_empty((count, ffn))
    launch(
        direct_up_routing, cdiv(tokens, config.warps) + count * cdiv(ffn, width),
        hidden, weights, out, call.w_up_scale, *extras.tensors, router.gating, router.padding,
        call.topk_weights, call.routes.ids, call.routes.expert_map, tokens,
        router.gating.stride(0), hidden.stride(0), *weights.stride(),
        CHOICES=choices, RENORMALIZE=router.renormalize, BLOCK_T=config.warps,
        BLOCK_E=power_of_two(choices), SLOTS=power_of_two(router.top_k),
        N=ffn, ACTIVATION=call.activation, GATED=call.gated, WIDTH=width,
        INTERLEAVED=extras.interleaved, **_settings(call, weights, extras, config),
    )  # fmt: skip
    return out


def launch_down(
    call: LayerCall, activated: Tensor, position: Tensor | None, config: GemmConfig
) -> Tensor:
    """The layer's result."""
    if config.specialized:
        return _launch_widening_down(call, activated, position, config)
    (tokens, top_k), weights, out = call.topk_weights.shape, call.w_down, call.output()
    slots = min(power_of_two(top_k), _MAX_SLOTS, config.block_n)
    width = config.block_n // slots
    launch(
        direct_down, tokens * cdiv(out.shape[1], width),
        activated, weights, out, call.w_down_scale, *call.down_extras.tensors, position,
        *call.routes.arguments, call.topk_weights, call.scale, tokens, *weights.stride(),
        N=out.shape[1], SLOTS=slots, WIDTH=width,
        **_settings(call, weights, call.down_extras, config),
    )  # fmt: skip
    return out


def _launch_widening_down(
    call: LayerCall, activated: Tensor, position: Tensor | None, config: GemmConfig
) -> Tensor:
    (tokens, top_k), weights, out = call.topk_weights.shape, call.w_down, call.output()
    strides = [stride // _RUN_BYTES for stride in weights.stride()[:2]]
    launch(
        widening_down_kernel(), tokens * cdiv(out.shape[1], config.block_n),
        activated, weights.view(torch.int32), out, call.w_down_scale, *call.down_extras.tensors,
        position, *call.routes.arguments, call.topk_weights, call.scale, tokens, *strides,
        E=len(weights), N=out.shape[1], K=call.ffn, TOP_K=top_k,
        SLOTS=min(power_of_two(top_k), config.warps), BLOCK_K=config.block_k,
        **call.down_extras.constants(call.weights),
        num_warps=config.warps, **checks.dependent_launch(call.device),
    )  # fmt: skip
    return out
