"""The kernel, and the layer around it. Only moetune's measuring processes import this module."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from moetune.ops import LayerInputs
from moetune.spec import Config, Shape


@triton.jit
def _multiply_routes(
    x,
    weights,
    out,
    order,
    bounds,
    N: tl.constexpr,
    K: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """A program multiplies all of one expert's routes by BLOCK_N rows of its weights."""
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.program_id(1).to(tl.int64)
    weight_rows = weights + (expert * N + columns)[None, :] * K
    has_column = (columns < N)[None, :]
    start = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    while start < end:
        places = start + tl.arange(0, BLOCK_M)
        routes = tl.load(order + places, mask=places < end, other=0)
        has_route = (places < end)[:, None]
        x_rows = x + (routes // ROUTES_PER_ROW)[:, None] * K
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            a = tl.load(x_rows + k[None, :], mask=has_route & (k < K)[None, :], other=0.0)
            b = tl.load(weight_rows + k[:, None], mask=has_column & (k < K)[:, None], other=0.0)
            total = tl.dot(a, b, total)
        tl.store(out + routes[:, None] * N + columns[None, :], total, mask=has_route & has_column)
        start += BLOCK_M


def _gemm(x: Tensor, weights: Tensor, order: Tensor, bounds: Tensor, config: Config) -> Tensor:
    """A row of fp32 for each route. A route whose id is -1 belongs to no expert, and stays 0."""
    experts, n, k = weights.shape
    out = x.new_zeros((len(order), n), dtype=torch.float32)
    _multiply_routes[triton.cdiv(n, config["block_n"]), experts](
        x,
        weights,
        out,
        order,
        bounds,
        N=n,
        K=k,
        ROUTES_PER_ROW=len(order) // len(x),
        BLOCK_M=config["block_m"],
        BLOCK_N=config["block_n"],
        BLOCK_K=config["block_k"],
        num_stages=config["stages"],
        num_warps=config["warps"],
    )
    return out


def _layer(inputs: LayerInputs, config: Config) -> Tensor:
    """Nothing here reads a value back from the GPU, so it captures into a CUDA graph."""
    dtype = inputs.hidden.dtype
    ids, order = inputs.topk_ids.flatten().sort()
    experts = torch.arange(len(inputs.w_up) + 1, dtype=ids.dtype, device=ids.device)
    bounds = torch.searchsorted(ids, experts)  # where each expert's routes begin in `order`
    gate, up = _gemm(inputs.hidden, inputs.w_up, order, bounds, config).chunk(2, dim=1)
    activated = (torch.nn.functional.silu(gate) * up).to(dtype).contiguous()
    rows = _gemm(activated, inputs.w_down, order, bounds, config)
    weighted = rows.unflatten(0, inputs.topk_ids.shape) * inputs.topk_weights[..., None]
    return weighted.sum(1).to(dtype)


def bind(shape: Shape, inputs: LayerInputs, config: Config) -> Callable[[], Tensor]:
    return partial(_layer, inputs, config)
