"""Launches the steps of a layer's plan, and holds the buffers that pass between them."""

from collections.abc import Callable

import torch
from torch import Tensor

from moetune.kernels import cache
from moetune.kernels.call import LayerCall
from moetune.kernels.direct import launch_down, launch_up, launch_up_routing
from moetune.kernels.gemm import Gemm, launch_gemm, launch_whole, new_parts, stored_parts
from moetune.kernels.jit.gemm import AS_ON_HOPPER
from moetune.kernels.merged import launch_merged
from moetune.kernels.permute import cleared, combine, new_compact
from moetune.kernels.plan import LayerPlan, Step
from moetune.kernels.quantize import new_quantized, quantize
from moetune.kernels.schedule import Routes, Tilings, new_pending, new_tiling, sort_routes
from moetune.kernels.topk import launch_topk
from moetune.spec.sizes import cdiv


def run_plan(
    plan: LayerPlan,
    call: LayerCall,
    after_step: Callable[[Step], None] | None,
    up_launcher: Callable[..., None] = launch_whole,
) -> Tensor:
    """The layer's result. The call must have at least one route. Training has its own up GEMM."""
    run = _Run(plan, call, up_launcher)
    for step in plan.steps:
        _LAUNCHERS[step](run)
        if after_step is not None:
            after_step(step)
    return run.rows


class _Run:
    """Each step replaces `rows` with its result. That frees the last step's for the next buffer."""

    def __init__(self, plan: LayerPlan, call: LayerCall, up_launcher: Callable[..., None]) -> None:
        self.plan, self.call, self.up_launcher = plan, call, up_launcher
        self.route_count = call.routes.ids.numel()
        self.rows = call.hidden
        self.scales: Tensor | None = None  # if `rows` is FP8
        self.position: Tensor | None = None  # each route's row; two direct GEMMs need none
        self.order: Tensor | None = None  # each row's route
        self.up_tiles: Tensor | Routes = call.routes
        self.down_tiles: Tensor | Routes = call.routes
        self.destinations: Tensor | None = None  # for a scatter: each row's token and weight
        self.pinned = cache.NOTHING
        self.first_kept: int | None = None
        self.pending: Tensor | None = None  # if the GEMMs are chained
        self.running: Gemm | None = None  # a chained up GEMM, whose memory DOWN must not be given

    def route(self) -> None:
        call = self.call
        assert call.router is not None
        launch_topk(call.router, call.topk_weights, call.routes.ids, call.device)

    def sort(self) -> None:
        plan, call, count = self.plan, self.call, self.route_count
        self.position = call.routes.ids.new_empty(count, dtype=torch.int32)
        self.order = torch.empty_like(self.position)
        experts, ragged = call.routes.experts, bool(plan.sched.ragged)
        up = new_tiling(count, experts, plan.up, call.weights, self.position, ragged)
        down = new_tiling(count, experts, plan.down, call.weights, self.position, ragged)
        self.up_tiles, self.down_tiles = up.table, down.table
        destinations = quantized = None
        if plan.down.scatter:
            self.destinations = self.position.new_empty((count, 2))
            destinations = call.topk_weights, call.scale, self.destinations
        if plan.sort_quantizes:
            self.rows, self.scales = new_quantized(
                len(call.hidden), call.hidden.shape[1], call.weights, call.hidden
            )
            quantized = call.hidden, self.rows, self.scales
        if plan.may_pin:
            self.pinned = cache.pinned_tokens(self.rows, bool(plan.sched.pin), call.device)
        pending = None
        if plan.chained:
            self.pending = new_pending(count, self.position)
            parts = stored_parts(plan.up, call.weights, call.w_up.shape[1], call.hidden.shape[1])
            pending = self.pending, parts
        sort_routes(
            call.routes,
            self.position,
            plan.sched,
            call.device,
            tilings=Tilings(self.order, up, down),
            pinned=self.pinned,
            destinations=destinations,
            quantized=quantized,
            pending=pending,
        )

    def quantize(self) -> None:
        self.rows, self.scales = quantize(self.rows, self.call.weights, self.call.device)

    def up(self) -> None:
        plan, call = self.plan, self.call
        size, scales = (self.route_count, call.ffn), None
        if plan.up_quantizes:
            activated, scales = new_quantized(*size, call.weights, call.hidden)
        else:
            activated = call.hidden.new_empty(size)
        if plan.inline:  # the GEMM fills it
            self.position = call.routes.ids.new_empty(self.route_count, dtype=torch.int32)
        gemm = Gemm(
            self.rows,
            call.w_up,
            activated,
            self.up_tiles,
            call.weights,
            top_k=call.routes.ids.shape[1],
            order=self.order,
            position=self.position if plan.inline else None,
            activation=(AS_ON_HOPPER.value if plan.activates_as_hopper else "") + call.activation,
            gated=call.gated,
            a_scale=self.scales,
            b_scale=call.w_up_scale,
            c_scale=scales,
            extras=call.up_extras,
        )
        if plan.chained:
            gemm = self.running = gemm._replace(pending=self.pending)
        self.up_launcher(gemm, plan.up, call.device)
        self.rows, self.scales = activated, scales

    def up_direct(self) -> None:
        self.rows = launch_up(self.call, self.position, self.plan.up)

    def up_routing(self) -> None:
        self.rows = launch_up_routing(self.call, self.plan.up)

    def _new_results(self) -> Tensor:
        plan, call = self.plan, self.call
        if plan.down.splits > 1:
            results = new_parts(self.route_count, call.w_down, plan.down)
        elif plan.down.compact:
            results = new_compact(self.route_count, call.hidden, call.weights)
        else:
            results = call.hidden.new_empty((self.route_count, call.hidden.shape[1]))
        if plan.keeps_results:
            self.first_kept = cache.first_kept_row(results, call.device)
        return results

    def down(self) -> None:
        results = self._new_results()
        self._launch_down(results, held=self.first_kept is not None)

    def merged(self) -> None:
        assert self.order is not None and isinstance(self.up_tiles, Tensor)
        self.rows = self._new_results()
        launch_merged(self.call, self.order, self.up_tiles, self.rows, self.plan.up)

    def down_direct(self) -> None:
        self.rows = launch_down(self.call, self.rows, self.position, self.plan.down)

    def down_scatter(self) -> None:
        config, device = self.plan.down, self.call.device
        out = cleared(self.call.output(), device, self.pinned)
        passes = cache.scatter_passes(out, self.rows, device)
        span = cdiv(cdiv(out.shape[1], config.block_n), passes or 1)
        # The portable kernel's additions take no cache hint.
        held = bool(passes and config.specialized)
        self._launch_down(out, held, span)
        if held:
            cache.release(out, device)

    def _launch_down(self, into: Tensor, held: bool, span: int | None = None) -> None:
        call = self.call
        gemm = Gemm(
            self.rows,
            call.w_down,
            into,
            self.down_tiles,
            call.weights,
            a_scale=self.scales,
            b_scale=call.w_down_scale,
            eviction="evict_last" if held else "",
            destinations=self.destinations,
            span=span,
            extras=call.down_extras,
            pending=self.pending,
        )
        launch_gemm(gemm, self.plan.down, call.device)
        self.rows, self.scales = into, None

    def combine(self) -> None:
        call = self.call
        assert self.position is not None
        self.rows = combine(
            self.rows,
            self.position,
            call.topk_weights,
            1.0 if call.scale is None else call.scale,
            call.output(),
            call.device,
            self.first_kept,
            self.pinned,
        )


_LAUNCHERS = {
    Step.ROUTE: _Run.route,
    Step.SORT: _Run.sort,
    Step.QUANTIZE_TOKENS: _Run.quantize,
    Step.UP: _Run.up,
    Step.UP_DIRECT: _Run.up_direct,
    Step.UP_ROUTING: _Run.up_routing,
    Step.QUANTIZE_ACTIVATED: _Run.quantize,
    Step.DOWN: _Run.down,
    Step.DOWN_DIRECT: _Run.down_direct,
    Step.DOWN_SCATTER: _Run.down_scatter,
    Step.MERGED: _Run.merged,
    Step.COMBINE: _Run.combine,
}
