"""Launches the backward pass's small reductions, on checked input that is not empty."""

from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.jit.training import sums as jit
from moetune.kernels.launcher import launch
from moetune.kernels.training.activation import RowWeights
from moetune.spec import Device
from moetune.spec.sizes import cdiv, power_of_two

_BLOCK = 1024
_TALL_ROWS = 32


def sum_route_parts(
    parts: Tensor, position: Tensor, extra: Tensor | None, scale: float, out: Tensor, device: Device
) -> None:
    lanes = power_of_two(parts.shape[1])
    block = max(_BLOCK // lanes, 1)
    launch(
        jit.sum_route_parts, cdiv(len(position), block),
        parts, position, extra, scale, out, len(position),
        PARTS=parts.shape[1], LANES=lanes, BLOCK=block, **checks.dependent_launch(device),
    )  # fmt: skip


def route_dots(
    tokens: Tensor,
    table: Tensor,
    ids: tuple[Tensor, Tensor | None, int],
    scale: float,
    out: Tensor,
    device: Device,
) -> None:
    """`ids` is as `Routes.arguments`, and `out` is [T, top_k]."""
    launch(
        jit.route_dots, out.numel(),
        tokens, tokens.stride(0), table, table.stride(0), len(table), *ids, scale, out,
        H=tokens.shape[1], TOP_K=out.shape[1], BLOCK=_BLOCK, **checks.dependent_launch(device),
    )  # fmt: skip


def group_sums(
    values: Tensor, offsets: Tensor, routing: RowWeights, out: Tensor, device: Device, tall: bool
) -> None:
    """`tall` groups have many rows each, and others about one."""
    rows = _TALL_ROWS if tall else 1
    block = 2 * _BLOCK // rows
    top_k = 0 if routing.weights is None else routing.weights.shape[1]
    launch(
        jit.group_sums, len(out) * cdiv(out.shape[1], block),
        values, values.stride(0), offsets, *routing, out,
        N=out.shape[1], TOP_K=top_k, ROWS=rows, BLOCK=block, **checks.dependent_launch(device),
    )  # fmt: skip
