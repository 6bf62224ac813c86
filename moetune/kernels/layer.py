"""The expert layer: schedule, up GEMM with gather and activation, down GEMM, weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import cache, checks
from moetune.kernels.direct import launch_down, launch_up
from moetune.kernels.gemm import Gemm, launch_gemm, launch_whole, new_parts, runnable
from moetune.kernels.permute import cleared, combine
from moetune.kernels.quantize import FP8, check_scales, new_quantized, quantize
from moetune.kernels.schedule import Routes, new_tile_table, sort_routes
from moetune.spec import ACTIVATIONS, FP8_BLOCK, Config, Device, check_choice, is_gated
from moetune.spec.sizes import cdiv
from moetune.targets.native.config import GemmConfig, LayerConfig
from moetune.targets.native.limits import INLINE_ROUTES, checked_layer_config
from moetune.weights import WeightFormat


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
    layer = checked_layer_config(config, device, checks.FORMATS[w_up.dtype])
    rows = topk_ids.numel()
    if rows == 0:
        return torch.zeros_like(hidden, memory_format=torch.contiguous_format)

    hidden, topk_weights = checks.with_dense_rows(hidden), topk_weights.contiguous()
    sched, up, down = layer.sched, layer.up, layer.down
    inline = bool(sched.inline) and rows <= INLINE_ROUTES and not (up.direct or down.scatter)
    up = runnable(up, hidden, w_up, True, inline, gated)
    fp8 = w_up_scale is not None
    whole_groups = up.specialized or (up.width(gated) == FP8_BLOCK and up.splits == 1)
    if fp8 and whole_groups and not down.direct:
        activated, scales = new_quantized(rows, ffn, hidden)  # the up GEMM quantises its result
    else:
        activated, scales = hidden.new_empty((rows, ffn)), None
    down = runnable(down, activated, w_down, False, inline)
    pinned = cache.NOTHING
    if not (inline or down.direct or fp8):
        pinned = cache.pinned_tokens(hidden, bool(sched.pin), device)
    with checks.on_device_of(hidden):
        quantized = None
        if fp8 and sched.quantize and not (inline or up.direct):
            quantized = (hidden, *new_quantized(len(hidden), width, hidden))
        plan = _schedule(
            routes,
            topk_weights,
            LayerConfig(sched, up, down),
            inline,
            pinned,
            quantized,
            device,
            checks.FORMATS[w_up.dtype],
        )
        position = plan.position
        if up.direct:
            launch_up(hidden, w_up, w_up_scale, activated, routes, position, activation, up, device)
        else:
            a, a_scale = hidden, None
            if fp8:
                a, a_scale = quantized[1:] if quantized else quantize(hidden, device)
            gemm = Gemm(
                a, w_up, activated, plan.up_tiles, topk_ids.shape[1], plan.order,
                position if inline else None, activation.removesuffix("_no_mul"), gated,
                a_scale, w_up_scale, scales,
            )  # fmt: skip
            launch_whole(gemm, up, device)
            # Buffers are dropped once they are spent, so that the next one can take their place.
            del gemm, a, a_scale, quantized
        if down.direct:
            return launch_down(
                activated, w_down, w_down_scale, topk_weights, routes, position, down, device
            )

        if fp8 and scales is None:
            activated, scales = quantize(activated, device)
        if down.scatter:
            results = cleared(hidden, device, pinned)
        elif down.splits > 1:
            results = new_parts(rows, w_down, down)
        else:
            results = hidden.new_empty((rows, width))
        whole_rows = not (inline or down.scatter or down.splits > 1)
        first_kept = cache.first_kept_row(results, device) if whole_rows else None
        gemm = Gemm(
            activated, w_down, results, plan.down_tiles, a_scale=scales, b_scale=w_down_scale,
            eviction="" if first_kept is None else "evict_last", targets=plan.targets,
        )  # fmt: skip
        if down.scatter:
            return _scatter(gemm, down, device)
        launch_gemm(gemm, down, device)
        del gemm, activated, scales
        assert position is not None  # only two direct GEMMs do without
        out = hidden.new_empty(hidden.shape)
        return combine(results, position, topk_weights, 1.0, out, device, first_kept, pinned)


def _scatter(gemm: Gemm, config: GemmConfig, device: Device) -> Tensor:
    """The down GEMM and the combine in one."""
    passes = cache.scatter_passes(gemm.c, gemm.a, device)
    span = cdiv(cdiv(gemm.c.shape[1], config.block_n), passes or 1)
    held = passes and config.specialized  # the portable kernel's additions take no cache hint
    launch_gemm(gemm._replace(span=span, eviction="evict_last" if held else ""), config, device)
    if held:
        cache.release(gemm.c, device)
    return gemm.c


class _Plan(NamedTuple):
    """What the scheduler finds, as far as the GEMMs need it."""

    up_tiles: Tensor | Routes
    down_tiles: Tensor | Routes
    position: Tensor | None = None  # each route's row
    order: Tensor | None = None  # each row's route
    targets: Tensor | None = None  # each row's token and weight


def _schedule(
    routes: Routes, weights: Tensor, layer: LayerConfig, inline: bool, pinned: cache.Pinned,
    quantized: tuple[Tensor, Tensor, Tensor] | None, device: Device, form: WeightFormat,
) -> _Plan:  # fmt: skip
    if layer.up.direct and layer.down.direct:
        return _Plan(routes, routes)
    rows = routes.ids.numel()
    position = routes.ids.new_empty(rows, dtype=torch.int32)
    if inline:  # the up GEMM fills it
        return _Plan(routes, routes, position)
    order = torch.empty_like(position)
    up_tiles = new_tile_table(rows, routes.experts, layer.up, position)
    down_tiles = new_tile_table(rows, routes.experts, layer.down, position)
    targets = position.new_empty((rows, 2)) if layer.down.scatter else None
    sort_routes(
        routes, position, layer.sched, device,
        form=form, tiles=(order, up_tiles, layer.up, down_tiles, layer.down), pinned=pinned,
        targets=None if targets is None else (weights, targets), quantized=quantized,
    )  # fmt: skip
    return _Plan(up_tiles, down_tiles, position, order, targets)
