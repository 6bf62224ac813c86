"""`torch.ops.moetune`: each kernel behind a schema, with its config chosen when it runs.

Choosing inside the operator is what lets one compiled graph serve every token count.
"""

from typing import Any

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import activation as activation_kernel
from moetune.kernels import grouped_mm as grouped_mm_kernel
from moetune.kernels import layer, schedule, topk
from moetune.kernels import permute as permute_kernel
from moetune.kernels.call import gating_shape
from moetune.kernels.checks import FLOATS, as_if_fresh, check_tensor
from moetune.kernels.projection import NO_EXTRAS, Extras
from moetune.kernels.training.outer import grouped_mm_over_rows
from moetune.runtime import active, recording, stage_gradients
from moetune.runtime.autograd_rules import TrainingForm
from moetune.runtime.config_text import parse_config_text
from moetune.runtime.library import needs_operator, operator
from moetune.runtime.training import are_floats, experts_forward
from moetune.targets.native.backward_config import parse_outer_config
from moetune.targets.native.grouped_mm_rules import parse_gemm_config
from moetune.weights import WeightFormat


def like_hidden(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


def run_layer(
    hidden: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor, topk_ids: Tensor,
    activation: str, expert_map: Tensor | None, w_gate_up_scale: Tensor | None,
    w_down_scale: Tensor | None, config: str | None, limit: float | None, scale: float,
    ep_size: int | None, out: Tensor | None = None, *, weights: WeightFormat | None = None,
    up_extras: Extras = NO_EXTRAS, down_extras: Extras = NO_EXTRAS,
    router: topk.Router | None = None, batch_invariant: bool = False,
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
        router=router,
        batch_invariant=batch_invariant or active.is_batch_invariant(),
    )
    if recording.recorder is not None:
        recording.recorder.record(hidden, w_down, topk_ids, expert_map)
    return result


def _train_experts(*args: Any) -> Tensor:
    hidden, w_gate_up, w_down, topk_weights, topk_ids, activation, expert_map = args[:7]
    config, limit, scale, ep_size = args[9:]
    return experts_forward(
        hidden, w_gate_up, w_down, topk_weights, None, None, topk_ids,
        expert_map, activation, limit, False, scale, ep_size, config,
    )[0]  # fmt: skip


@operator(
    "fused_experts",
    like_hidden,
    TrainingForm(_train_experts, lambda *args: are_floats(args[2], *args[7:9])),
    factors=(0, 1, 2),
)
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


def _train_moe(
    hidden: Tensor, gating: Tensor, w_gate_up: Tensor, w_down: Tensor, *args: Any
) -> Tensor:
    routing, layer_options = args[:6], args[6:]
    if gating.shape != (wanted := gating_shape(hidden, w_down, layer_options[1])):
        raise InputError(f"gating must have shape {list(wanted)}, not {list(gating.shape)}")
    weights, ids = fused_topk(gating, *routing)
    return _train_experts(hidden, w_gate_up, w_down, weights, ids, *layer_options, None)


@operator(
    "fused_moe",
    like_hidden,
    TrainingForm(_train_moe, lambda *args: are_floats(args[3], *args[12:14])),
    factors=(0, 2, 3),
)
def fused_moe(
    hidden: Tensor, gating: Tensor, w_gate_up: Tensor, w_down: Tensor, top_k: int,
    scoring: str = "softmax", renormalize: bool = False, bias: Tensor | None = None,
    groups: int = 1, top_groups: int = 1, activation: str = "silu",
    expert_map: Tensor | None = None, w_gate_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None, config: str | None = None, limit: float | None = None,
    scale: float = 1.0,
) -> Tensor:  # fmt: skip
    check_tensor("gating", gating, gating_shape(hidden, w_down, expert_map), FLOATS, hidden)
    router = topk.checked_router(gating, top_k, scoring, renormalize, bias, groups, top_groups)
    return run_layer(
        hidden, w_gate_up, w_down, *router.new_routes(), activation, expert_map,
        w_gate_up_scale, w_down_scale, config, limit, scale, None, router=router,
    )  # fmt: skip


def _fake_grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: object) -> Tensor:
    if b.ndim != 2:
        return a.new_empty((*a.shape[:-1], b.shape[-1]))
    groups = offs.shape if offs is not None and a.ndim == 2 else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[1]))


@operator("grouped_mm", _fake_grouped_mm, stage_gradients.GROUPED_MM, factors=(0, 1))
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, config: str | None = None
) -> Tensor:
    if b.ndim != 2:
        return _by_row_groups(a, b, offs, config)
    if offs is None:
        raise InputError(f"with no offs, b must have shape [G, K, N], not {list(b.shape)}")
    if a.ndim == 3:  # the groups are b's columns, so this is the usual form transposed
        check_tensor("with a 3-D a, b", b, (a.shape[2], None), (a.dtype,), a)
        return _by_row_groups(b.T, a.mT, offs, config).T.contiguous()
    chosen = None if config is None else parse_outer_config(parse_config_text(config))
    return grouped_mm_over_rows(a, b, offs, chosen)


def _by_row_groups(a: Tensor, b: Tensor, offs: Tensor | None, config: str | None) -> Tensor:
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


@operator("fused_topk", _fake_topk, stage_gradients.FUSED_TOPK)
def fused_topk(
    gating: Tensor, top_k: int, scoring: str = "softmax", renormalize: bool = False,
    bias: Tensor | None = None, groups: int = 1, top_groups: int = 1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if active.is_batch_invariant():
        check_tensor("gating", gating, (None, None), FLOATS)
        gating = as_if_fresh(gating)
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


@operator("permute", _fake_permute, stage_gradients.PERMUTE)
def permute(
    hidden: Tensor, topk_ids: Tensor, experts: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return permute_kernel.permute(hidden, topk_ids, experts, expert_map=expert_map)


def _fake_unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, *_: object) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))


@operator("unpermute", _fake_unpermute, stage_gradients.UNPERMUTE)
def unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float = 1.0) -> Tensor:
    return permute_kernel.unpermute(rows, fwd_idx, weights, scale)


@operator(
    "silu_and_mul",
    lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
    stage_gradients.SILU_AND_MUL,
)
def silu_and_mul(x: Tensor) -> Tensor:
    return activation_kernel.silu_and_mul(x)


def _fake_schedule(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, ...]:
    tiles = rows // block_m + offsets.shape[0] - 1
    return tuple(offsets.new_empty(size, dtype=torch.int32) for size in (tiles, tiles, 1))


@operator("schedule_tiles", _fake_schedule)
def schedule_tiles(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    return schedule.schedule_tiles(offsets, rows, block_m)
