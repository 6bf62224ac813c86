"""Contenders written in plain torch, with no host sync, so that they capture into graphs."""

import torch
from torch import Tensor
from torch.nn import functional

from moetune.bench.contest import UnsupportedError, require_plain_swiglu
from moetune.ops import LayerInputs
from moetune.spec import Shape


def permute(hidden: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, the experts' offsets and each route's row."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
    position = torch.empty_like(order)
    position.scatter_(0, order, torch.arange(len(order), device=ids.device))
    rows = hidden.index_select(0, order // ids.shape[1])
    return rows, torch.searchsorted(sorted_ids, bounds, out_int32=True), position


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    if a.is_cuda and (a.dtype != torch.bfloat16 or torch.cuda.get_device_capability() < (9, 0)):
        raise UnsupportedError("torch._grouped_mm syncs with the host, except in bf16 from sm_90")
    return torch._grouped_mm(a, b, offs)


def layer(shape: Shape, inputs: LayerInputs) -> Tensor:
    """The expert layer on two calls of torch._grouped_mm."""
    require_plain_swiglu(shape)
    rows, offsets, position = permute(inputs.hidden, inputs.topk_ids, shape.experts)
    gate, up = grouped_mm(rows, inputs.w_up.mT, offsets[1:]).chunk(2, dim=1)
    results = grouped_mm(functional.silu(gate) * up, inputs.w_down.mT, offsets[1:])
    by_token = results.index_select(0, position).view(-1, shape.top_k, shape.hidden)
    return (inputs.topk_weights.to(by_token.dtype)[:, None] @ by_token)[:, 0]
