"""Plain-torch twins of the kernels, in fp32, and the measure by which outputs are judged."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from moetune.spec import CLAMPED_SWIGLUS
from moetune.weights import BLOCK_FP8, FP32, WeightFormat

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


def output_error(out: Tensor, expected: Tensor) -> float:
    """The worst row's relative error, so that one bad row cannot hide; inf if not finite."""
    if out.shape != expected.shape:
        return math.inf
    if out.numel() == 0:
        return 0.0
    size = expected.float().norm(dim=-1)
    # A row that is nearly zero by chance is judged against a hundredth of the usual size.
    size = size.maximum(size.mean() / 100).clamp_min(1e-30)
    error = ((out.float() - expected).norm(dim=-1) / size).max().item()
    return error if math.isfinite(error) else math.inf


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
    logits = gating.float()
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    choice = scores if bias is None else scores + bias
    if top_groups < groups:
        members = choice.unflatten(1, (groups, -1))
        merit = members.sort(descending=True).values[..., : 1 if bias is None else 2].sum(-1)
        rank = merit.argsort(descending=True, stable=True).argsort()
        choice = members.masked_fill(rank[..., None] >= top_groups, -math.inf).flatten(1)
    ids = choice.argsort(descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(-1, keepdim=True)
        weights = torch.where(total == 0, 0.0, weights / total)  # every score may underflow
    return weights, ids.int()


def _local_ids(topk_ids: Tensor, experts: int, expert_map: Tensor | None) -> Tensor:
    """Flat local ids, with `experts` for a route that goes nowhere."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map.long()[ids * known], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, experts)


def permute(
    hidden: Tensor, topk_ids: Tensor, experts: int, *, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    ids = _local_ids(topk_ids, experts, expert_map)
    order = ids.argsort(stable=True)
    offsets = torch.searchsorted(ids[order], torch.arange(experts + 1, device=ids.device))
    rows = hidden[order // topk_ids.shape[1]].masked_fill((ids[order] == experts)[:, None], 0)
    position = torch.where(ids < experts, order.argsort(), -1)
    return rows, offsets[:-1].int(), offsets.diff().int(), offsets, position.int()


def unpermute(rows: Tensor, fwd_idx: Tensor, weights: Tensor, scale: float = 1.0) -> Tensor:
    index = fwd_idx.reshape(weights.shape).long()
    out = rows.new_zeros((len(weights), rows.shape[1]), dtype=torch.float32)
    for row, weight in zip(index.T, weights.T, strict=True):
        live = (row >= 0) & (row < len(rows))
        out += torch.where(live[:, None], weight[:, None].float() * rows[row * live].float(), 0)
    return out * scale


def schedule_tiles(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    sizes = offsets.diff().tolist()
    tiles = [(e, row) for e, size in enumerate(sizes) for row in range(0, size, block_m)]
    padded = tiles + [(-1, 0)] * (rows // block_m + len(sizes) - len(tiles))
    table = offsets.new_tensor(padded, dtype=torch.int32)
    return table[:, 0], table[:, 1], table.new_tensor([len(tiles)])


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return functional.silu(gate) * up


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None) -> Tensor:
    if offs is None:
        return a.float() @ b.float()
    out = a.new_zeros((len(a), b.shape[2]), dtype=torch.float32)
    ends = offs.tolist()
    for matrix, start, end in zip(b, [0, *ends], ends, strict=False):
        out[start:end] = a[start:end].float() @ matrix.float()
    return out


def _matrix(weights: WeightFormat, values: Tensor, scales: Tensor | None, expert: int) -> Tensor:
    return weights.dequantize(values[expert], None if scales is None else scales[expert])


def _activate(x: Tensor, activation: str, limit: float | None) -> Tensor:
    if activation.endswith("_no_mul"):
        return _ACTIVATIONS[activation.removesuffix("_no_mul")](x)
    gate, up = x.chunk(2, dim=1)
    limit = limit or CLAMPED_SWIGLUS.get(activation)
    if limit is None:
        return _ACTIVATIONS[activation](gate) * up
    up = up.clamp(-limit, limit)
    if activation == "swiglu_step":
        return functional.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return _ACTIVATIONS[activation](gate) * up


def fused_experts(
    hidden: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    scale: float = 1.0,
    expert_map: Tensor | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    weights: WeightFormat | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """The default format is the one that the public op takes: floats, or with scales block FP8."""
    weights = weights or (FP32 if w_up_scale is None else BLOCK_FP8)
    experts, top_k = len(w_up), topk_ids.shape[1]
    ids = _local_ids(topk_ids, experts, expert_map)
    order = ids.argsort(stable=True)
    sizes = torch.bincount(ids, minlength=experts + 1).tolist()
    tokens = (order // max(top_k, 1)).split(sizes)
    shares = topk_weights.flatten().float()[order, None].split(sizes)
    inputs = hidden.float()
    out = torch.zeros_like(inputs)
    for expert in range(experts):
        if sizes[expert]:
            x = inputs[tokens[expert]] @ _matrix(weights, w_up, w_up_scale, expert).T
            x = _activate(x if up_bias is None else x + up_bias[expert], activation, limit)
            x = x @ _matrix(weights, w_down, w_down_scale, expert).T
            if down_bias is not None:
                x += down_bias[expert]
            out.index_add_(0, tokens[expert], x * shares[expert])
    return out * scale
