"""What to call before serving: choose the source, compile ahead, and see what will be used."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moetune.errors import InputError, NoGpuError
from moetune.kernels import checks
from moetune.runtime import active, ops
from moetune.runtime.resolver import Resolution
from moetune.spec import DEFAULT_TOKENS, MAX_TOKENS, check_size, settings

_ROUTING_OPTIONS = ("scoring", "renormalize", "bias", "groups", "top_groups")


def configure(
    source: str | os.PathLike[str] | None = None,
    *,
    routing: str | None = None,
    deterministic: bool = True,
) -> None:
    """Take configs from a service's URL, a database or a table file, and read it now.

    None means MOETUNE_SOURCE, else the local database. `routing` names the profile to prefer where
    several were tuned. A service is followed as it changes; call again to re-read the others.
    A source that cannot be read and has no snapshot raises InputError, and changes nothing. A
    service that is down does not: it is tried again in the background.

    Unless `deterministic`, the layer may add a token's routes in any order. That is faster in
    prefill, but the last bits of a result then differ from call to call.
    """
    if not isinstance(deterministic, bool):
        raise InputError(f"deterministic must be True or False, not {deterministic!r}")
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
    chosen = active.Active(location, routing, deterministic)
    chosen.resolver.open(device)
    active.replace(chosen)


def explain(w_down: Tensor, top_k: int, tokens: int, *, activation: str = "silu") -> Resolution:
    """The config that the layer with these down weights would use, and how it was chosen."""
    check_size("top_k", top_k, MAX_TOKENS)
    check_size("tokens", tokens, MAX_TOKENS)
    return active.current().explain(w_down, (tokens, top_k), activation)


@torch.no_grad()
def warmup(
    w_gate_up: Tensor,
    w_down: Tensor,
    top_k: int,
    tokens: int | Iterable[int] = DEFAULT_TOKENS,
    *,
    hidden_dtype: torch.dtype | None = None,
    gating_dtype: torch.dtype | None = None,
    weights_dtype: torch.dtype = torch.float32,
    ids_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> None:
    """Read the source, and compile what `fused_moe` and `fused_experts` need at each token count.

    Layers of one shape share their kernels, so one layer's weights do for all. Kernels are compiled
    for the dtypes of the real call: the tokens (by default the weights', or bf16 with FP8), the
    logits (by default the tokens'), and the routing given to `fused_experts`. `options` are
    `fused_moe`'s, from `scoring` on.
    """
    if not isinstance(w_down, Tensor) or w_down.ndim != 3:
        raise InputError("w_down must be a tensor of shape [E, H, F]")
    hidden_dtype = hidden_dtype or (torch.bfloat16 if w_down.element_size() == 1 else w_down.dtype)
    routing = {name: options.pop(name) for name in _ROUTING_OPTIONS if name in options}
    experts = len(w_down if options.get("expert_map") is None else options["expert_map"])
    for count in tokens if isinstance(tokens, Iterable) else [tokens]:
        check_size("tokens", count, MAX_TOKENS)
        hidden = w_down.new_zeros((count, w_down.shape[1]), dtype=hidden_dtype)
        gating = hidden.new_zeros((count, experts), dtype=gating_dtype or hidden_dtype)
        weights, ids = ops.fused_topk(gating, top_k, **routing)
        for weights_as, ids_as in {(weights.dtype, ids.dtype), (weights_dtype, ids_dtype)}:
            given = weights.to(weights_as), ids.to(ids_as)
            ops.fused_experts(hidden, w_gate_up, w_down, *given, **options)
