"""The expert layer: schedule, up GEMM with gather and activation, down GEMM, weighted sum."""

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.gemm import Gemm, launch_gemm, runnable
from moetune.kernels.limits import INLINE_ROUTES, checked_layer_config
from moetune.kernels.permute import combine
from moetune.kernels.quantize import FP8, check_scales, quantize
from moetune.kernels.schedule import Routes, new_tile_table, sort_routes
from moetune.spec import ACTIVATIONS, Config, check_choice, is_gated


def fused_experts(
    hidden: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    config: Config,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
) -> Tensor:
    """Run each token through its experts and sum the weighted results.

    Args:
        hidden: [T, H].
        w_up: [E, 2F, H] with gate rows first, or [E, F, H] for an activation that is not gated.
        w_down: [E, H, F].
        topk_weights: [T, top_k].
        topk_ids: [T, top_k]. An id outside 0..E-1 contributes exactly zero.
        expert_map: [all experts], each one's index on this rank or -1. Applied to the ids first.
        w_up_scale, w_down_scale: for FP8 weights, one fp32 scale per 128 x 128 block.

    Returns:
        [T, H], in the dtype of `hidden`.
    """
    check_choice("activation", activation, ACTIVATIONS)
    gated = is_gated(activation)
    checks.check_tensor("hidden", hidden, (None, None), checks.FLOATS)
    device = checks.tensor_device(hidden)
    width = hidden.shape[1]
    checks.check_tensor("w_down", w_down, (None, width, None), (hidden.dtype, FP8), hidden)
    experts, _, ffn = w_down.shape
    up_shape = (experts, 2 * ffn if gated else ffn, width)
    checks.check_tensor("w_gate_up", w_up, up_shape, (w_down.dtype,), hidden)
    routes = Routes.checked(hidden, topk_ids, experts, expert_map)
    checks.check_tensor("topk_weights", topk_weights, topk_ids.shape, checks.FLOATS, hidden)
    if width == 0 or ffn == 0:
        raise InputError(f"H and F must be at least 1, not {width} and {ffn}")
    w_up_scale = check_scales("w_up_scale", w_up_scale, w_up, device)
    w_down_scale = check_scales("w_down_scale", w_down_scale, w_down, device)
    layer = checked_layer_config(config, device, w_up.element_size())
    rows = topk_ids.numel()
    if rows == 0:
        return torch.zeros_like(hidden, memory_format=torch.contiguous_format)

    hidden = checks.with_dense_rows(hidden)
    inline = bool(layer.sched.inline) and rows <= INLINE_ROUTES
    activated = hidden.new_empty((rows, ffn))
    up = runnable(layer.up, hidden, w_up, True, inline)
    down = runnable(layer.down, activated, w_down, False, inline)
    position = torch.empty(rows, dtype=torch.int32, device=hidden.device)
    with checks.on_device_of(hidden):
        up_tiles: Tensor | Routes = routes
        down_tiles: Tensor | Routes = routes
        order = None
        if not inline:
            order = torch.empty_like(position)
            up_tiles = new_tile_table(rows, experts, up, hidden)
            down_tiles = new_tile_table(rows, experts, down, hidden)
            tiles = (order, up_tiles, up, down_tiles, down)
            sort_routes(routes, position, layer.sched, device, tiles=tiles)

        a, a_scale = (hidden, None) if w_up_scale is None else quantize(hidden, device)
        gemm = Gemm(
            a, w_up, activated, up_tiles, topk_ids.shape[1], order, position if inline else None,
            activation.removesuffix("_no_mul"), gated, a_scale, w_up_scale,
        )  # fmt: skip
        launch_gemm(gemm, up, device)

        a, a_scale = (activated, None) if w_down_scale is None else quantize(activated, device)
        # Buffers are dropped as soon as they are spent, so that the next one can take their place.
        del gemm, activated
        results = hidden.new_empty((rows, width))
        launch_gemm(
            Gemm(a, w_down, results, down_tiles, a_scale=a_scale, b_scale=w_down_scale),
            down,
            device,
        )
        del a, a_scale
        return combine(results, position, topk_weights, 1.0, device)
