"""Our layer as one of vLLM's experts classes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from moetune.errors import MoetuneError
from moetune.integrations.vllm import routing
from moetune.integrations.vllm.activations import GPT_OSS, our_activation
from moetune.integrations.vllm.operands import format_of, operands
from moetune.integrations.vllm.refusal import UnsupportedLayerError
from moetune.kernels import quantize
from moetune.kernels.plan import routes_in_up
from moetune.runtime import active
from moetune.runtime.config_text import config_text
from moetune.runtime.operators import run_layer
from moetune.runtime.prepare import warm_up_like
from moetune.spec import MAX_TOKENS
from moetune.spec.sizes import cdiv


def _never_offered(*_: object) -> bool:
    """vLLM's own selection would ask these. It never meets this class: `support.py` decides."""
    return False


class MoetuneExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    """The routed experts of one layer. Shared experts and the routed scale stay the engine's."""

    expects_unquantized_inputs = True  # our kernels quantise the tokens themselves

    _supports_current_device = staticmethod(_never_offered)
    _supports_no_act_and_mul = staticmethod(_never_offered)
    _supports_quant_scheme = staticmethod(_never_offered)
    _supports_activation = staticmethod(_never_offered)
    _supports_parallel_config = staticmethod(_never_offered)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._most_tokens = _most_tokens(moe_config)
        self._warm_dtypes: set[tuple[torch.dtype, torch.dtype]] = set()
        self._warm_logits: set[tuple[torch.dtype, int]] = set()  # by type and stride
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._weights = format_of(quant_config)
        # Only 16-bit weights are left so: servers update those without processing them again.
        self._alternating = moe_config.activation.value == GPT_OSS and self._weights is None
        self._activation: dict[str, Any] = {}  # settled at the first call

    @property
    def routes_in_moetune(self) -> bool:
        """Not if every batch must be routed alike: our weights' last bits are not the engine's."""
        return not (self._batch_invariant or active.is_batch_invariant())

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: object,
        activation: object,
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: object,
        apply_router_weight_on_input: bool,
    ) -> None:
        if apply_router_weight_on_input:  # the engine has done so, and its top-k is then 1
            tokens = len(hidden_states)
            topk_weights = _ones(max(tokens, self._most_tokens), hidden_states.device)[:tokens]
        if topk_ids.dtype is torch.uint32:
            topk_ids = topk_ids.view(torch.int32)
        tensors = hidden_states, w1.data, w2.data, topk_weights, topk_ids
        # These are the layer's own parameters, which EPLB and reloads change in place.
        options = operands(self.quant_config, self._weights, self._alternating)
        options |= {"expert_map": expert_map, "ep_size": self.moe_config.ep_size}
        options["batch_invariant"] = self._batch_invariant
        if (dtypes := (topk_weights.dtype, topk_ids.dtype)) not in self._warm_dtypes:
            # The engine's profiling pass is the first to show what the router gives.
            self._settle_activation(activation)
            warm_up_like(range(1, self._most_tokens + 1), *tensors, **options | self._activation)
            self._warm_dtypes.add(dtypes)
        options |= self._activation
        if (offer := routing.offer_to(self)) is not None:
            self._warm_up_routing(offer, tensors[:3], options)
            if offer.route_by_engine is not None:
                _route_and_run(offer, tensors, output, options)
                return
        run_layer(*tensors, config=None, scale=1.0, out=output, **options)

    def _warm_up_routing(
        self, offer: routing.Offer, tensors: tuple[Tensor, Tensor, Tensor], options: dict[str, Any]
    ) -> None:
        logits = offer.logits
        if (form := (logits.dtype, logits.stride(0))) in self._warm_logits:
            return
        counts = range(1, min(self._most_tokens, routing.MOST_TOKENS) + 1)
        # The profiling pass does not show whether later ones will mark their padding.
        for padding in (None, logits.new_empty(len(logits), dtype=torch.bool)):
            router = offer.router(padding)
            warm_up_like(counts, *tensors, *router.new_routes(), router=router, **options)
        self._warm_logits.add(form)

    def _settle_activation(self, activation: Any) -> None:
        """A model may alter a layer after it was taken. Stopping beats a different answer."""
        try:
            name, limit = our_activation(activation.value, self.activation_config)
            self._activation = {"activation": name, "limit": limit}
            if activation is not self.moe_config.activation:
                raise UnsupportedLayerError(f"its activation is now {activation.value}")
            if self.post_gemm2_hook is not None:
                raise UnsupportedLayerError("it needs each expert's output before the sum")
        except UnsupportedLayerError as reason:
            raise MoetuneError(
                f"the model changed an MoE layer after moetune had taken it: {reason}. "
                "Unset MOETUNE_PLUGIN"
            ) from None


def _route_and_run(
    offer: routing.Offer, tensors: tuple[Tensor, ...], output: Tensor, options: dict[str, Any]
) -> None:
    """Run a call whose routing is still to be done. Only the direct kernels gain by doing it."""
    hidden, w_up, w_down, weights, ids = tensors
    if ids is not offer.unwritten_ids or offer.route_by_engine is None:
        raise MoetuneError(
            "vLLM used a layer's expert ids before moetune had chosen them. Unset MOETUNE_PLUGIN"
        )
    layer = [options[name] for name in ("activation", "w_down_scale", "ep_size", "weights")]
    config = active.current().config_for(w_down, ids.shape, *layer)
    stored_as = options["weights"] or quantize.format_of(w_down, options["w_down_scale"])
    gains = routes_in_up(config, ids.numel(), w_up.shape[1], stored_as)
    router = offer.router(offer.padding()) if gains else None
    if router is None or not router.is_plain:
        router, (weights, ids) = None, offer.route_by_engine()
    run_layer(
        hidden, w_up, w_down, weights, ids,
        config=config_text(config), scale=1.0, out=output, router=router, **options,
    )  # fmt: skip


def _most_tokens(moe: Any) -> int:
    """The largest batch: all that the ranks gather, each padded for sequence parallelism."""
    own = cdiv(moe.max_num_tokens, moe.sp_size) * moe.sp_size
    return int(min(own * moe.dp_size * moe.pcp_size, MAX_TOKENS))


@cache
def _ones(tokens: int, device: torch.device) -> Tensor:
    """Routing weights that change nothing. All layers share them, and graphs rely on their life."""
    return torch.ones((tokens, 1), dtype=torch.float32, device=device)
