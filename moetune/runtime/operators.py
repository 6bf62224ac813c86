"""`torch.ops.moetune`: each kernel behind a schema, with its config chosen when it runs.

Choosing inside the operator is what lets one compiled graph serve every token count.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels import activation as activation_kernel
from moetune.kernels import grouped_mm as grouped_mm_kernel
from moetune.kernels import layer, schedule, topk
from moetune.kernels import permute as permute_kernel
from moetune.kernels.checks import FLOATS, check_tensor
from moetune.kernels.projection import NO_EXTRAS, Extras
from moetune.runtime import active, recording
from moetune.runtime.library import forward_only, needs_operator
from moetune.spec import Config, Value
from moetune.targets.native.grouped_mm_rules import parse_gemm_config
from moetune.weights import WeightFormat


def config_text(config: Mapping[str, Value] | None) -> str | None:
    """A config as an operator's argument. torch.compile cannot trace a JSON encoder."""
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise IllegalConfigError(f"config must be a mapping, not {type(config).__name__}")
    return ",".join([f"{name}={config[name]}" for name in config])


@lru_cache(maxsize=4096)
def parse_config_text(text: str) -> Config:
    values = {}
    for name, _, value in (field.partition("=") for field in text.split(",") if field):
        if not value.isdecimal() and value not in ("False", "True"):
            raise IllegalConfigError(f"{name} must be a whole number, not {value!r}")
        values[name] = int(value) if value.isdecimal() else int(value == "True")
    return Config(values)


def like_hidden(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


def run_layer(
    hidden: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor, topk_ids: Tensor,
    activation: str, expert_map: Tensor | None, w_gate_up_scale: Tensor | None,
    w_down_scale: Tensor | None, config: str | None, limit: float | None, scale: float,
    ep_size: int | None, out: Tensor | None = None, *, weights: WeightFormat | None = None,
    up_extras: Extras = NO_EXTRAS, down_extras: Extras = NO_EXTRAS,
) -> Tensor:  # fmt: skip
    if config is None:
        ranks = active.ranks_of(w_down, expert_map, ep_size)
        chosen = active.current().config_for(
            w_down, topk_ids.shape, activation, w_down_scale, ranks, weights
        )
    else:
        chosen = parse_config_text(config)
    result = layer.fused_experts(
        hidden,
        w_gate_up,
        w_down,
        topk_weights,
        topk_ids,
        chosen,
        activation=activation,
        limit=limit,
        expert_map=expert_map,
        w_up_scale=w_gate_up_scale,
        w_down_scale=w_down_scale,
        scale=scale,
        out=out,
        weights=weights,
        up_extras=up_extras,
        down_extras=down_extras,
    )
    if recording.recorder is not None:
        recording.recorder.record(hidden, w_down, topk_ids, expert_map)
    return result


@forward_only("fused_experts", like_hidden)
def fused_experts(
    hidden: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor, topk_ids: Tensor,
    activation: str = "silu", expert_map: Tensor | None = None,
    w_gate_up_scale: Tensor | None = None, w_down_scale: Tensor | None = None,
    config: str | None = None, limit: float | None = None, scale: float = 1.0,
    ep_size: int | None = None,
) -> Tensor:  # fmt: skip
    return run_layer(
        hidden, w_gate_up, w_down, topk_weights, topk_ids, activation, expert_map,
        w_gate_up_scale, w_down_scale, config, limit, scale, ep_size,
    )  # fmt: skip


def fused_experts_into(out: Tensor, *args: Any) -> Tensor:
    """`fused_experts`, with the kernels writing into `out`. Only a traced call makes a copy."""
    if not needs_operator((*args, out)):
        return run_layer(*args, out=out)  # type: ignore[misc]
    return copy_into(out, fused_experts(*args))


def copy_into(out: Tensor, result: Tensor) -> Tensor:
    if not isinstance(out, Tensor) or (out.shape, out.dtype) != (result.shape, result.dtype):
        raise InputError("out must be a tensor of the shape and dtype of hidden")
    return out.copy_(result)


@forward_only("fused_moe", like_hidden)
def fused_moe(
    hidden: Tensor, gating: Tensor, w_gate_up: Tensor, w_down: Tensor, top_k: int,
    scoring: str = "softmax", renormalize: bool = False, bias: Tensor | None = None,
    groups: int = 1, top_groups: int = 1, activation: str = "silu",
    expert_map: Tensor | None = None, w_gate_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None, config: str | None = None, limit: float | None = None,
    scale: float = 1.0,
) -> Tensor:  # fmt: skip
    # Otherwise the routes to the surplus experts would contribute zero without a word.
    experts = (w_down if expert_map is None else expert_map).shape[:1]
    check_tensor("gating", gating, (*hidden.shape[:1], *experts), FLOATS, hidden)
    weights, ids = topk.fused_topk(
        gating, top_k, scoring, renormalize, bias=bias, groups=groups, top_groups=top_groups
    )
    return run_layer(
        hidden, w_gate_up, w_down, weights, ids,
        activation, expert_map, w_gate_up_scale, w_down_scale, config, limit, scale, None,
    )  # fmt: skip


def _fake_grouped_mm(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


@forward_only("grouped_mm", _fake_grouped_mm)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, config: str | None = None
) -> Tensor:
    if config is not None:
        chosen = parse_config_text(config)
    elif b.ndim != 3 or len(b) == 0:
        raise InputError(f"b must have shape [G, K, N] with G above 0, not {list(b.shape)}")
    else:
        chosen = active.current().gemm_config_for(b, a.shape[:-1].numel())
    return grouped_mm_kernel.grouped_mm(a, b, offs, parse_gemm_config(chosen))


def _fake_topk(gating: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    size = (gating.shape[0], top_k)
    return gating.new_empty(size, dtype=torch.float32), gating.new_empty(size, dtype=torch.int32)


@forward_only("fused_topk", _fake_topk)
def fused_topk(
    gating: Tensor, top_k: int, scoring: str = "softmax", renormalize: bool = False,
    bias: Tensor | None = None, groups: int = 1, top_groups: int = 1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return topk.fused_topk(
        gating, top_k, scoring, renormalize, bias=bias, groups=groups, top_groups=top_groups
    )


def _fake_permute(hidden: Tensor, topk_ids: Tensor, experts: int, *_: object) -> tuple[Tensor, ...]:
    routes = topk_ids.numel()
    return (
        hidden.new_empty((routes, hidden.shape[1])),
        hidden.new_empty(experts, dtype=torch.int32),
        hidden.new_empty(experts, dtype=torch.int32),
        hidden.new_empty(experts + 1, dtype=torch.int64),
        hidden.new_empty(routes, dtype=torch.int32),
    )


@forward_only("permute", _fake_permute)
def permute(
    hidden: Tensor, topk_ids: Tensor, experts: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return permute_kernel.permute(hidden, topk_ids, experts, expert_map=expert_map)


def _fake_unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, *_: object) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))


@forward_only("unpermute", _fake_unpermute)
def unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float = 1.0) -> Tensor:
    return permute_kernel.unpermute(rows, fwd_idx, weights, scale)


@forward_only("silu_and_mul", lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)))
def silu_and_mul(x: Tensor) -> Tensor:
    return activation_kernel.silu_and_mul(x)


def _fake_schedule(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, ...]:
    tiles = rows // block_m + offsets.shape[0] - 1
    return tuple(offsets.new_empty(size, dtype=torch.int32) for size in (tiles, tiles, 1))


@forward_only("schedule_tiles", _fake_schedule)
def schedule_tiles(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    return schedule.schedule_tiles(offsets, rows, block_m)
