"""`bench permute`: grouping the tokens by expert, beside vLLM and plain torch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from moetune.bench.contest import OURS, Call, calls_per_graph, compete, seeded_normal
from moetune.bench.layer import VLLM
from moetune.bench.report import Report, Row, roofline_us
from moetune.runtime import ops
from moetune.spec import Shape
from moetune.tuner.routing import Routing

PEERS = {"vllm": VLLM, "torch": "moetune.bench.torch_peers"}

Arguments = tuple[Tensor, Tensor, int]  # tokens, expert ids, E
Permuted = tuple[Tensor, Tensor, Tensor]  # rows, offsets, each route's row


def run(
    report: Report,
    cases: Sequence[tuple[int, int, int, int]],
    wanted: Sequence[str] | None,
    dtype: str,
) -> None:
    card = report.card
    peers = {
        name: import_module(PEERS[name]).permute for name in report.import_peers(PEERS, wanted)
    }
    contenders = {name: partial(_bind, op) for name, op in ({OURS: _ours} | peers).items()}
    normal = seeded_normal(card, dtype)
    for tokens, hidden, experts, top_k in cases:
        moved_bytes = 2 * tokens * hidden * (1 + top_k) + 8 * (tokens * top_k + 2 * experts + 1)
        shape, inputs = Shape(experts, top_k, hidden, 1), []
        for index in range(calls_per_graph(card.device, moved_bytes)):
            ids = torch.from_numpy(Routing().draw(shape, tokens, 0, index)).to(card.place)
            inputs.append((normal(tokens, hidden), ids, experts))
        outcome = compete(card, contenders, inputs, partial(_error, inputs[-1]), 0.0)
        case = {"T": tokens, "H": hidden, "E": experts, "top_k": top_k}
        shown = {"GB/s": moved_bytes / outcome.latency_us[OURS] / 1e3}
        report.add(Row(case, roofline_us(card.device, 0, moved_bytes), outcome, shown))


def _bind(op: Callable[..., Permuted], arguments: Arguments) -> Call:
    return partial(op, *arguments)


def _ours(hidden: Tensor, ids: Tensor, experts: int) -> Permuted:
    rows, _, _, offsets, position = ops.permute(hidden, ids, experts)
    return rows, offsets, position


def _error(arguments: Arguments, permuted: Permuted) -> float:
    """Zero for any valid grouping, as the order within an expert is the contender's choice."""
    (hidden, ids, experts), (rows, offsets, position) = arguments, permuted
    ids, position = ids.flatten().long(), position.long()
    routes = torch.arange(len(ids), device=ids.device)
    right = (
        torch.equal(position.sort().values, routes)
        and int(offsets[0]) == 0
        and torch.equal(offsets.diff().long(), ids.bincount(minlength=experts))
        and torch.equal(ids.sort().values[position], ids)
        and torch.equal(rows[position], hidden[routes // (len(ids) // len(hidden))])
    )
    return 0.0 if right else math.inf
