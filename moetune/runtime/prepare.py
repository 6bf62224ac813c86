"""What to call before serving: choose the source, compile ahead, and see what will be used."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moetune.errors import InputError, NoGpuError
from moetune.kernels import checks
from moetune.kernels.call import checked_call
from moetune.kernels.precompile import compile_launches, layer_launches, without_memory
from moetune.kernels.topk import checked_router
from moetune.kernels.triton_api import load_onto_gpu
from moetune.runtime import active, ops
from moetune.runtime.config_text import config_text, parse_config_text
from moetune.runtime.resolver import Resolution
from moetune.runtime.warm_layer import binaries_of, configs_at
from moetune.spec import MAX_TOKENS, Value, check_size, is_gated, settings
from moetune.targets.native.invariance import LayerSizes, invariant_config

WARMED_TOKENS = 16384  # the largest batch of vLLM's defaults
_ROUTING_OPTIONS = ("scoring", "renormalize", "bias", "groups", "top_groups")


def configure(
    source: str | os.PathLike[str] | None = None,
    *,
    routing: str | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
) -> None:
    """Take configs from a service's URL, a database or a table file, and read it now.

    None means MOETUNE_SOURCE, else the local database. `routing` names the profile to prefer where
    several were tuned. A service is followed as it changes; call again to re-read the others.
    A source that cannot be read and has no snapshot raises InputError, and changes nothing. A
    service that is down does not: it is tried again in the background.

    Unless `deterministic`, the layer may add a token's routes in any order. That is faster in
    prefill, but the last bits of a result then differ from call to call.

    With `batch_invariant`, the layer gives a token the same bits whatever else is in its batch.
    """
    for name, switch in (("deterministic", deterministic), ("batch_invariant", batch_invariant)):
        if not isinstance(switch, bool):
            raise InputError(f"{name} must be True or False, not {switch!r}")
    if batch_invariant and not deterministic:
        raise InputError("batch_invariant needs a fixed order of sums, so deterministic=True")
    if source is not None and not (isinstance(source, str | os.PathLike) and os.fspath(source)):
        raise InputError(f"the source must be a URL or a path, not {source!r}")
    location = settings.source() if source is None else os.fspath(source)
    # Another GPU's rows may be read after the working directory has changed.
    if location is not None and "://" not in location:
        location = os.path.abspath(os.path.expanduser(location))  # noqa: PTH100, PTH111
    try:
        device = checks.current_device()
    except NoGpuError:
        device = checks.INTERPRETER
    chosen = active.Active(location, routing, deterministic, batch_invariant)
    chosen.resolver.open(device)
    active.replace(chosen)


def explain(
    w_down: Tensor,
    top_k: int,
    tokens: int,
    *,
    activation: str = "silu",
    w_down_scale: Tensor | None = None,
    ep_size: int = 1,
) -> Resolution:
    """The config that the layer with these down weights would use, and how it was chosen."""
    check_size("top_k", top_k, MAX_TOKENS)
    check_size("tokens", tokens, MAX_TOKENS)
    layer = active.LayerKey.of(w_down, w_down_scale, top_k, activation, ep_size)
    found = active.current().explain(w_down, layer, tokens)
    if not active.is_batch_invariant():
        return found
    (experts, hidden, ffn), device = layer.sizes, checks.tensor_device(w_down)
    sizes = LayerSizes(experts, hidden, ffn, is_gated(activation))
    config = invariant_config(found.config, device, layer.weights, sizes, tokens * top_k)
    return replace(found, config=config, reason=f"{found.reason}; made batch-invariant")


@torch.no_grad()
def warmup(
    w_gate_up: Tensor,
    w_down: Tensor,
    top_k: int,
    tokens: int | Iterable[int] = range(1, WARMED_TOKENS + 1),
    *,
    hidden_dtype: torch.dtype | None = None,
    gating_dtype: torch.dtype | None = None,
    weights_dtype: torch.dtype = torch.float32,
    ids_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> None:
    """Read the source, and compile what `fused_moe` and `fused_experts` need at each token count.

    All cores compile. Layers of one shape share their kernels, so one layer's weights do for all.
    Kernels are compiled for the dtypes of the real call: the tokens (by default the weights', or
    bf16 with FP8), the logits (by default the tokens'), and the routing given to `fused_experts`.
    `options` are the two layers' keywords, from `scoring` on.
    """
    checks.check_tensor("w_down", w_down, (None, None, None), tuple(checks.FORMATS))
    token_dtype = getattr(torch, checks.FORMATS[w_down.dtype].token_dtype)
    hidden = w_down.new_zeros((1, w_down.shape[1]), dtype=hidden_dtype or token_dtype)
    routing = {name: options.pop(name) for name in _ROUTING_OPTIONS if name in options}
    expert_map, ep_size = options.get("expert_map"), options.get("ep_size")
    experts = len(w_down) * (ep_size or 1) if expert_map is None else len(expert_map)
    gating = hidden.new_zeros((1, experts), dtype=gating_dtype or hidden.dtype)
    weights, ids = ops.fused_topk(gating, top_k, **routing)
    counts = token_counts(tokens)
    for weights_as, ids_as in {(weights.dtype, ids.dtype), (weights_dtype, ids_dtype)}:
        given = weights.to(weights_as), ids.to(ids_as)
        warm_up_like(counts, hidden, w_gate_up, w_down, *given, **options)
    if expert_map is not None or experts == len(w_down):  # `fused_moe` takes no local ids
        router = checked_router(gating, top_k, **routing)
        warm_up_like(counts, hidden, w_gate_up, w_down, weights, ids, router=router, **options)


def token_counts(tokens: int | Iterable[int]) -> list[int]:
    counts = list(tokens) if isinstance(tokens, Iterable) else [tokens]
    for count in counts:
        check_size("tokens", count, MAX_TOKENS)
    return counts


def warm_up_like(
    tokens: Sequence[int],
    hidden: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    w_gate_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    config: Mapping[str, Value] | None = None,
    ep_size: int | None = None,
    batch_invariant: bool = False,
    **options: Any,
) -> None:
    """Compile all that calls of `fused_experts` like this one need, at each of these token counts.

    The arguments are only looked at. For a shape that is warm already, this costs next to nothing.
    """
    options |= {"w_up_scale": w_gate_up_scale, "w_down_scale": w_down_scale}
    options["batch_invariant"] = batch_invariant or active.is_batch_invariant()
    tensors = hidden, w_gate_up, w_down, topk_weights, topk_ids
    call = checked_call(*tensors, activation=activation, **options)
    current, ranks = active.current(), active.ranks_of(w_down, call.routes.expert_map, ep_size)
    top_k = topk_ids.shape[1]
    layer = active.LayerKey.of(w_down, w_down_scale, top_k, activation, ranks, call.weights)
    if config is not None:
        chosen, like = parse_config_text(config_text(config)), without_memory(call)
        batches = {binaries_of(chosen, count * top_k, call): count for count in tokens}
        launches = [one for n in batches.values() for one in layer_launches(like, n, chosen)]
    elif (warm := current.warm_layer(layer)).needs(call, tokens):
        launches = warm.add(call, configs_at(tokens, partial(current.explain, w_down, layer)))
    else:
        return
    with checks.on_device_of(w_down):
        for binary in compile_launches(launches, call.device, settings.usable_cores()):
            load_onto_gpu(binary)
