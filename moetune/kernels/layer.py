"""The expert layer: schedule, up GEMM with gather and activation, down GEMM, weighted sum."""

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import cache, checks
from moetune.kernels.config import LayerConfig
from moetune.kernels.direct import launch_down, launch_up
from moetune.kernels.gemm import Gemm, launch_gemm, runnable
from moetune.kernels.limits import INLINE_ROUTES, checked_layer_config
from moetune.kernels.permute import combine
from moetune.kernels.quantize import FP8, check_scales, new_quantized, quantize
from moetune.kernels.schedule import Routes, new_tile_table, sort_routes
from moetune.spec import ACTIVATIONS, Config, Device, check_choice, is_gated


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

    hidden, topk_weights = checks.with_dense_rows(hidden), topk_weights.contiguous()
    inline = bool(layer.sched.inline) and rows <= INLINE_ROUTES and not layer.up.direct
    up = runnable(layer.up, hidden, w_up, True, inline)
    if w_up_scale is not None and up.specialized and not layer.down.direct:
        activated, scales = new_quantized(rows, ffn, hidden)  # the up GEMM quantises its result
    else:
        activated, scales = hidden.new_empty((rows, ffn)), None
    down = runnable(layer.down, activated, w_down, False, inline)
    pinned = cache.NOTHING
    if not (inline or down.direct) and w_up_scale is None:
        pinned = cache.pinned_tokens(hidden, bool(layer.sched.pin), device)
    with checks.on_device_of(hidden):
        position, order, up_tiles, down_tiles = _schedule(
            routes, LayerConfig(layer.sched, up, down), inline, pinned, device
        )
        if up.direct:
            launch_up(hidden, w_up, w_up_scale, activated, routes, position, activation, up, device)
        else:
            a, a_scale = (hidden, None) if w_up_scale is None else quantize(hidden, device)
            gemm = Gemm(
                a, w_up, activated, up_tiles, topk_ids.shape[1], order,
                position if inline else None, activation.removesuffix("_no_mul"), gated,
                a_scale, w_up_scale, scales,
            )  # fmt: skip
            launch_gemm(gemm, up, device)
            # Buffers are dropped once they are spent, so that the next one can take their place.
            del gemm, a, a_scale
        if down.direct:
            return launch_down(
                activated, w_down, w_down_scale, topk_weights, routes, position, down, device
            )

        assert position is not None  # only two direct GEMMs do without
        if w_down_scale is not None and scales is None:
            activated, scales = quantize(activated, device)
        results = hidden.new_empty((rows, width))
        first_kept = None if inline else cache.first_kept_row(results, device)
        gemm = Gemm(
            activated, w_down, results, down_tiles, a_scale=scales, b_scale=w_down_scale,
            eviction="" if first_kept is None else "evict_last",
        )  # fmt: skip
        launch_gemm(gemm, down, device)
        del gemm, activated, scales
        return combine(results, position, topk_weights, 1.0, device, first_kept, pinned)


def _schedule(
    routes: Routes, layer: LayerConfig, inline: bool, pinned: cache.Pinned, device: Device
) -> tuple[Tensor | None, Tensor | None, Tensor | Routes, Tensor | Routes]:
    """Each route's row, each row's route and both GEMMs' tiles, as far as the GEMMs need them."""
    if layer.up.direct and layer.down.direct:
        return None, None, routes, routes
    rows = routes.ids.numel()
    position = routes.ids.new_empty(rows, dtype=torch.int32)
    if inline:  # the up GEMM fills it
        return position, None, routes, routes
    order = torch.empty_like(position)
    up_tiles = new_tile_table(rows, routes.experts, layer.up, position)
    down_tiles = new_tile_table(rows, routes.experts, layer.down, position)
    tiles = (order, up_tiles, layer.up, down_tiles, layer.down)
    sort_routes(routes, position, layer.sched, device, tiles=tiles, pinned=pinned)
    return position, order, up_tiles, down_tiles
