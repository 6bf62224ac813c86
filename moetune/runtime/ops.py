"""The public ops. T tokens, E experts on this rank, H their input width, F their width.

They are differentiable, make no host sync, and capture into CUDA graphs.
"""

from collections.abc import Mapping

from torch import Tensor

from moetune.runtime import operators
from moetune.runtime.config_text import config_text
from moetune.spec import Value


def fused_moe(
    hidden: Tensor,
    gating: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w_gate_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    config: Mapping[str, Value] | None = None,
    limit: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The whole layer: `fused_topk` on `gating`, then `fused_experts`. Returns [T, H]."""
    return operators.fused_moe(
        hidden, gating, w_gate_up, w_down, top_k, scoring, renormalize, bias, groups, top_groups,
        activation, expert_map, w_gate_up_scale, w_down_scale, config_text(config),
        limit, scale,
    )  # fmt: skip


def fused_experts(
    hidden: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w_gate_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    config: Mapping[str, Value] | None = None,
    limit: float | None = None,
    scale: float = 1.0,
    ep_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The expert layer with routing given. Returns [T, H].

    Args:
        hidden: [T, H].
        w_gate_up: [E, 2F, H], gate rows first; [E, F, H] if `activation` ends in `_no_mul`.
        w_down: [E, H, F].
        topk_weights: [T, top_k].
        topk_ids: [T, top_k], int32 or int64. An id that names no expert contributes zero.
        activation: One of `moetune.spec.ACTIVATIONS`, "swiglu_oai" or "swiglu_step".
        expert_map: For expert parallelism: each global id's local expert, or -1.
        w_gate_up_scale: For FP8 weights: one fp32 scale per block of 128 x 128, or of 64 x 64.
        w_down_scale: Likewise.
        config: A native config for the forward pass, in place of the resolved one.
        limit: Before the activation, the gate is cut off at it, and the up value clipped to it.
        scale: A factor on the result, such as a model's routed scaling factor.
        ep_size: Among how many ranks the experts are spread, which decides the config. By default
            it follows from `expert_map`; give it where the ids are local already.
        out: Where to write the result. It may be `hidden` itself.
    """
    args = (
        hidden, w_gate_up, w_down, topk_weights, topk_ids, activation, expert_map,
        w_gate_up_scale, w_down_scale, config_text(config), limit, scale, ep_size,
    )  # fmt: skip
    if out is None:
        return operators.fused_experts(*args)
    return operators.fused_experts_into(out, *args)


def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, *, config: Mapping[str, Value] | None = None
) -> Tensor:
    """Multiply each group of `a` by its matrix in `b` [G, K, N], stored in either order.

    `a` is [S, K] with `offs` [G] holding each group's end row, giving [S, N], or [G, M, K] with no
    `offs`, giving [G, M, N]. `config` holds one GEMM's fields, such as `block_m`, to use in place
    of the resolved ones.

    As in torch, `b` may be 2-D. Then [M, S] times [S, N] gives [G, M, N], with `offs` cutting the
    sum, and [G, M, K] times [K, S] gives [M, S], with `offs` cutting the columns.
    """
    return operators.grouped_mm(a, b, offs, config_text(config))


def fused_topk(
    gating: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Score logits [T, E] by softmax or sigmoid; return fp32 weights and int32 ids, best first.

    `bias` [E] shifts the selection but not the weights. With `groups`, only the experts of each
    token's best `top_groups` groups can be picked.
    """
    return operators.fused_topk(gating, top_k, scoring, renormalize, bias, groups, top_groups)


def permute(
    hidden: Tensor, topk_ids: Tensor, experts: int, *, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Copy each token's row once per route, grouped by ascending expert with no padding.

    Returns the rows [T * top_k, H]; each expert's first row and row count, both [E] int32; their
    prefix sum [E + 1] int64; and each route's row [T * top_k] int32, or -1 if it has no expert.
    """
    return operators.permute(hidden, topk_ids, experts, expert_map)


def unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float = 1.0) -> Tensor:
    """Sum each token's `rows` [R, H], found through `fwd_idx`, by `weights` [T, top_k]."""
    return operators.unpermute(rows, fwd_idx, weights, scale)


def silu_and_mul(x: Tensor) -> Tensor:
    """[M, 2F] to [M, F]: SiLU of the first half, times the second."""
    return operators.silu_and_mul(x)


def schedule_tiles(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut the experts' rows, given as a prefix sum [E + 1] of at most `rows`, into tiles.

    Returns each tile's expert and its first row within that expert, both of length
    `rows // block_m + E` with -1 and 0 in unused places, and the tile count [1]; all int32.
    """
    return operators.schedule_tiles(offsets, rows, block_m)
