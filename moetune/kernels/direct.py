"""Launches the kernels that multiply each route on its own."""

from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.jit.direct import direct_down, direct_up
from moetune.kernels.launcher import launch
from moetune.kernels.schedule import Routes
from moetune.spec import Device, is_gated
from moetune.spec.sizes import cdiv, power_of_two
from moetune.targets.native.config import GemmConfig

_MAX_SLOTS = 8  # routes of one token that a program multiplies side by side


def _settings(weights: Tensor, config: GemmConfig, device: Device) -> dict[str, int]:
    experts, _, depth = weights.shape
    return {
        "E": experts, "K": depth, "BLOCK_K": min(config.block_k, max(power_of_two(depth), 16)),
        "num_warps": config.warps, "num_stages": 1, **checks.dependent_launch(device),
    }  # fmt: skip


def launch_up(
    hidden: Tensor, weights: Tensor, scales: Tensor | None, out: Tensor, routes: Routes,
    position: Tensor | None, activation: str, config: GemmConfig, device: Device,
) -> None:  # fmt: skip
    """Fill `out`, [routes, F], at the rows in `position`, or with none in the order of routes."""
    gated = is_gated(activation)
    (count, ffn), width = out.shape, config.width(gated)
    launch(
        direct_up, count * cdiv(ffn, width),
        hidden, weights, out, scales, position, *routes.arguments, count,
        hidden.stride(0), *weights.stride(),
        N=ffn, TOP_K=routes.ids.shape[1], ACTIVATION=activation.removesuffix("_no_mul"),
        GATED=gated, WIDTH=width, **_settings(weights, config, device),
    )  # fmt: skip


def launch_down(
    activated: Tensor, weights: Tensor, scales: Tensor | None, topk_weights: Tensor,
    routes: Routes, position: Tensor | None, config: GemmConfig, device: Device,
) -> Tensor:  # fmt: skip
    """The layer's result. `topk_weights` must be contiguous since before the up kernel ran."""
    tokens, top_k = topk_weights.shape
    out = activated.new_empty((tokens, weights.shape[1]))
    slots = min(power_of_two(top_k), _MAX_SLOTS, config.block_n)
    width = config.block_n // slots
    launch(
        direct_down, tokens * cdiv(out.shape[1], width),
        activated, weights, out, scales, position, *routes.arguments, topk_weights, tokens,
        *weights.stride(),
        N=out.shape[1], TOP_K=top_k, SLOTS=slots, WIDTH=width, **_settings(weights, config, device),
    )  # fmt: skip
    return out
