"""Lets our first kernel route a few tokens, in place of vLLM's top-k kernel.

vLLM asks its router for ids and weights, and hands them to the experts. Where nothing reads them
on the way, the router gives unwritten tensors instead, and leaves the logits for the experts.
Those fill the tensors in their first kernel, or run the engine's router after all.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moetune.kernels.topk import Router, checked_router

# No larger batch is likely to have a direct config, and putting its routing off costs host time.
MOST_TOKENS = 16


@dataclass
class Offer:
    """One call of a layer that may route by itself."""

    experts: object
    logits: Tensor
    top_k: int
    renormalize: bool
    # Once the engine's router has been put off: the tensors that it gave, and how to run it.
    unwritten_ids: Tensor | None = None
    route_by_engine: Callable[[], tuple[Tensor, Tensor]] | None = None

    def router(self, padding: Tensor | None) -> Router:
        return checked_router(self.logits, self.top_k, "softmax", self.renormalize, padding=padding)

    def padding(self) -> Tensor | None:
        mask: Tensor | None = get_moe_padding_mask(len(self.logits))
        return mask


_offer: ContextVar[Offer | None] = ContextVar("routing offered to the experts", default=None)


def offer_to(experts: object) -> Offer | None:
    offer = _offer.get()
    return offer if offer is not None and offer.experts is experts else None


def attach() -> None:
    run_experts, route = MoERunner._apply_quant_method, FusedTopKRouter._compute_routing

    @wraps(run_experts)
    def apply_quant_method(
        self: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        earlier = _offer.set(_offer_of(self, router_logits))
        try:
            return run_experts(self, hidden_states, router_logits, *args, **kwargs)
        finally:
            _offer.reset(earlier)

    @wraps(route)
    def compute_routing(
        self: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        by_engine = partial(route, self, hidden_states, router_logits, *args, **kwargs)
        offer = _offer.get()
        if offer is None or offer.logits is not router_logits or len(router_logits) > MOST_TOKENS:
            return by_engine()
        weights, ids = offer.router(None).new_routes()
        offer.unwritten_ids, offer.route_by_engine = ids, by_engine
        return weights, ids

    MoERunner._apply_quant_method = apply_quant_method
    FusedTopKRouter._compute_routing = compute_routing


def _offer_of(runner: Any, logits: Tensor) -> Offer | None:
    """Asked at each call, since a server turns capture on after it has built its layers."""
    layer, router = runner.routed_experts, runner.router
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    experts = getattr(kernel, "fused_experts", None)
    # Classes are matched exactly, since a model's subclass may use the routes in its own way.
    if (
        type(runner) is not MoERunner
        or type(router) is not FusedTopKRouter
        or not getattr(experts, "routes_in_moetune", False)
        or router.scoring_func != "softmax"
        or logits.shape[1:] != (layer.global_num_experts,)
        or _reads_routes_first(layer, router, kernel)
    ):
        return None
    return Offer(experts, logits, router.top_k, router.renormalize)


def _reads_routes_first(layer: Any, router: Any, kernel: Any) -> bool:
    """Whether anything needs the ids or the weights before the experts run."""
    return bool(
        router.eplb_state is not None  # it counts the ids, and maps them to replicas
        or router.capture_fn is not None
        or router._routing_replay_out is not None
        or layer.apply_router_weight_on_input
        or type(kernel.prepare_finalize) is not MoEPrepareAndFinalizeNoDPEPModular  # it sends them
    )
