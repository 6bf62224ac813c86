"""Moving tokens into expert order, and their results back."""

import torch
from torch import Tensor

from moetune.kernels import cache, checks
from moetune.kernels.jit.compact import combine_compact, row_runs
from moetune.kernels.jit.rows import clear_rows, combine_rows, scatter_rows
from moetune.kernels.launcher import launch
from moetune.kernels.schedule import Routes, sort_routes
from moetune.spec import Device
from moetune.spec.sizes import cdiv
from moetune.targets.native.config import SchedConfig
from moetune.weights import WeightFormat

_BLOCK = 1024
_COMPACT_RUNS = 128
_SORT = SchedConfig(block=64, threads=128)


def permute(
    hidden: Tensor, topk_ids: Tensor, experts: int, *, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Group copies of the tokens by expert, with no padding. Within an expert, routes keep order.

    Args:
        hidden: [T, H].
        topk_ids: [T, top_k]. An id outside 0..E-1, after `expert_map`, gets no row.

    Returns:
        The rows, [T * top_k, H], zero past the last used one; each expert's first row and its
        number of rows, both [E] int32; the same offsets followed by the total, [E + 1] int64; and
        each route's row or -1, [T * top_k] int32.
    """
    checks.check_tensor("hidden", hidden, (None, None), checks.FLOATS)
    device = checks.tensor_device(hidden)
    routes = Routes.checked(hidden, topk_ids, experts, expert_map)
    (tokens, width), count = hidden.shape, topk_ids.numel()
    rows = hidden.new_empty((count, width))
    position = hidden.new_empty(count, dtype=torch.int32)
    new = position.new_empty if count else position.new_zeros
    starts, sizes, offsets = new(experts), new(experts), new(experts + 1, dtype=torch.int64)
    with checks.on_device_of(hidden):
        if count:
            sort_routes(routes, position, _SORT, device, totals=(starts, sizes, offsets))
        if rows.numel():
            hidden = checks.with_dense_rows(hidden)
            launch(
                scatter_rows, tokens * cdiv(width, _BLOCK),
                hidden, hidden.stride(0), position, offsets[experts:], rows,
                H=width, TOP_K=topk_ids.shape[1], BLOCK=_BLOCK, **checks.dependent_launch(device),
            )  # fmt: skip
    return rows, starts, sizes, offsets, position


def unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float = 1.0) -> Tensor:
    """Sum each token's weighted rows in fp32, in the order of its routes, and round once.

    Args:
        rows: [R, H].
        fwd_idx: [T * top_k] or [T, top_k], each route's row. One outside 0..R-1 contributes zero.
        weights: [T, top_k].

    Returns:
        [T, H].
    """
    checks.check_tensor("rows", rows, (None, None), checks.FLOATS)
    device = checks.tensor_device(rows)
    checks.check_tensor("weights", weights, (None, None), checks.FLOATS, rows)
    flat = not isinstance(fwd_idx, Tensor) or fwd_idx.dim() != 2
    shape = (weights.numel(),) if flat else weights.shape
    checks.check_tensor("fwd_idx", fwd_idx, shape, checks.INDICES, rows)
    checks.check_number("scale", scale)
    if rows.numel() == 0 or weights.numel() == 0:
        return rows.new_zeros((weights.shape[0], rows.shape[1]))
    with checks.on_device_of(rows):
        rows, out = checks.with_dense_rows(rows), rows.new_empty((len(weights), rows.shape[1]))
        return combine(rows, fwd_idx.contiguous(), weights, scale, out, device)


def combine(
    rows: Tensor,
    position: Tensor,
    weights: Tensor,
    scale: float,
    out: Tensor,
    device: Device,
    first_spent: int | None = None,
    pinned: cache.Pinned = cache.NOTHING,
) -> Tensor:
    """`unpermute` on checked, non-empty input, into `out`. Wider rows are a split GEMM's parts.

    They may be compact. It destroys the rows from `first_spent` on, and lets go of what is
    `pinned`.
    """
    (tokens, top_k), width = weights.shape, out.shape[1]
    if is_compact(rows):
        launch(
            combine_compact, tokens * cdiv(row_runs(width), _COMPACT_RUNS),
            rows, position, weights.contiguous(), float(scale), out, first_spent, *pinned,
            H=width, TOP_K=top_k, BLOCK=_COMPACT_RUNS, num_warps=2,
            **checks.dependent_launch(device),
        )  # fmt: skip
        return out
    count, splits = len(rows), rows.shape[1] // width
    launch(
        combine_rows, tokens * cdiv(width, _BLOCK),
        rows, rows.stride(0), count, position, weights.contiguous(), float(scale), out,
        first_spent, *pinned,
        H=width, TOP_K=top_k, SPLITS=splits, BLOCK=_BLOCK, **checks.dependent_launch(device),
    )  # fmt: skip
    return out


def new_compact(rows: int, hidden: Tensor, weights: WeightFormat) -> Tensor:
    """Room for this many compact rows, as wide as the tokens. See jit/compact.py."""
    tail = torch.int16 if weights.activation_group else torch.int32
    run_elements = 1 + 8 // tail.itemsize
    return hidden.new_empty((rows, run_elements * row_runs(hidden.shape[1])), dtype=tail)


def is_compact(rows: Tensor) -> bool:
    return not rows.is_floating_point()


def cleared(out: Tensor, device: Device, pinned: cache.Pinned) -> Tensor:
    """Zero the layer's output, for a GEMM to add into. Lets go of what is `pinned`."""
    tokens, width = out.shape
    launch(
        clear_rows, tokens * cdiv(width, 2 * _BLOCK), out, *pinned,
        H=width, BLOCK=2 * _BLOCK, **checks.dependent_launch(device),
    )  # fmt: skip
    return out
