"""A training step of the expert layer: its time, the memory that it keeps, and its errors."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

import moetune
from moetune.bench import train_peers
from moetune.bench.contest import OURS, Outcome, UnsupportedError, seeded_normal
from moetune.bench.report import Report, Row, roofline_us
from moetune.errors import InputError, MoetuneError
from moetune.ops import get_op, reference
from moetune.spec import BackwardShape, Shape
from moetune.spec.versions import installed_version
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.messages import describe

Layer = Callable[..., Tensor]
GRADIENTS = ("tokens", "w_gate_up", "w_down", "routing")
_ROUNDS = 7
_CALLS = 5  # in a row, so that the host runs ahead of the GPU as it does in a model
_TOLERANCE = 0.02
_MIB = 2**20


class Passes(NamedTuple):
    """What one row times."""

    trained: tuple[int, ...]  # places in GRADIENTS
    backward: bool
    forwards: int  # its FLOPs, in forward passes


PASSES = {
    "forward": Passes((0, 1, 2, 3), False, 1),
    "both": Passes((0, 1, 2, 3), True, 3),
    "both, frozen": Passes((0, 3), True, 2),
}


class TrainReport(Report):
    @property
    def versions(self) -> dict[str, str]:
        peers = {package: installed_version(package) for package in ("sonic-moe", "liger-kernel")}
        return super().versions | {name: version for name, version in peers.items() if version}

    @property
    def method(self) -> str:
        return (
            f"gradients checked against fp32; eager, {_CALLS} steps in a row; median of {_ROUNDS} "
            "shuffled rounds; floors at the datasheet's peak rates"
        )


class Step(NamedTuple):
    leaves: list[Tensor]  # in the order of GRADIENTS
    ids: Tensor
    grad: Tensor

    @classmethod
    def draw(cls, card: Card, shape: Shape, tokens: int) -> "Step":
        normal, (e, h, f) = (
            seeded_normal(card, shape.dtype),
            (shape.experts, shape.hidden, shape.ffn),
        )
        weights, ids = normal(tokens, e, dtype=torch.float32).topk(shape.top_k)
        w_up, w_down = normal(e, shape.up_width, h) * h**-0.5, normal(e, h, f) * f**-0.5
        leaves = [normal(tokens, h), w_up, w_down, weights.softmax(-1)]
        return cls(leaves, ids.int(), normal(tokens, h))

    def run(self, layer: Layer, passes: Passes) -> tuple[Tensor, ...]:
        """The wanted gradients, or with no backward pass the result."""
        leaves = [x.detach().requires_grad_(i in passes.trained) for i, x in enumerate(self.leaves)]
        out = layer(*leaves, self.ids)
        if not passes.backward:
            return (out,)
        return torch.autograd.grad(out, [leaves[i] for i in passes.trained], self.grad)

    def in_fp32(self) -> "Step":
        return Step([x.float() for x in self.leaves], self.ids, self.grad.float())


def check_layers(shapes: Iterable[Shape]) -> None:
    for shape in shapes:
        BackwardShape.like(shape)  # refuses quantised weights
        if shape.ep_size > 1:
            raise InputError("train routes to all experts, so it takes no --ep")


@torch.enable_grad()
def run(
    report: Report, shapes: Sequence[Shape], counts: Sequence[int], peers: Sequence[str] | None
) -> None:
    names = report.import_peers(train_peers.MODULES, peers)
    for shape in shapes:
        ours = partial(moetune.fused_experts, activation=shape.activation)
        layers: dict[str, Layer] = {OURS: ours}
        layers |= {
            n: train_peers.LAYERS[n] if shape.activation == "silu" else _unfit for n in names
        }
        for tokens in counts:
            _add_rows(report, shape, tokens, layers)


def _unfit(*_: Tensor) -> Tensor:
    raise UnsupportedError("it is set up for SwiGLU experts")


def _add_rows(report: Report, shape: Shape, tokens: int, layers: Mapping[str, Layer]) -> None:
    card, step = report.card, Step.draw(report.card, shape, tokens)
    exact = partial(reference.fused_experts, activation=shape.activation)
    in_fp32 = step.in_fp32()
    expected = in_fp32.run(exact, PASSES["both"])
    with torch.no_grad():
        expected_out = in_fp32.run(exact, PASSES["forward"])
    del in_fp32
    case = {"E": shape.experts, "top_k": shape.top_k, "H": shape.hidden, "F": shape.ffn}
    case["T"] = tokens
    for label, passes in PASSES.items():
        wanted = [expected[i] for i in passes.trained] if passes.backward else expected_out
        outcome, calls, errors, kept = Outcome(), {}, {}, {}
        for name, layer in layers.items():
            try:
                errors[name] = _checked_errors(step.run(layer, passes), wanted)
            except Exception as failure:
                known = isinstance(failure, MoetuneError | UnsupportedError)
                reason = str(failure) if known else describe(failure)
                if name == OURS:
                    raise MoetuneError(f"{name} was not timed: {reason}") from failure
                outcome.skipped[name] = reason
                continue
            outcome.error[name] = max(errors[name])
            kept[name] = _kept_bytes(
                card, partial(step.run, layer, passes._replace(backward=False))
            )
            calls[name] = partial(step.run, layer, passes)
        outcome.latency_us = _time_in_turns(card, calls)
        flops = passes.forwards * get_op(shape.op).flops(shape, tokens)
        moved = passes.forwards * get_op(shape.op).moved_bytes(shape, tokens, shape.experts)
        shown = {"TFLOPS": flops / outcome.latency_us[OURS] / 1e6}
        details = {"errors": errors, "kept_bytes": kept}
        floor_us = roofline_us(card.device, flops, moved)
        report.add(Row(case | {"passes": label}, floor_us, outcome, shown, details))


def _checked_errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Each tensor's relative error as a whole."""
    pairs = zip(found, expected, strict=True)
    errors = [((x.detach().float() - y).norm() / y.norm()).item() for x, y in pairs]
    if not all(error <= _TOLERANCE for error in errors):
        listed = ", ".join(f"{error:.3g}" for error in errors)
        raise MoetuneError(f"its results are off by {listed}; the tolerance is {_TOLERANCE:g}")
    return errors


def _kept_bytes(card: Card, forward: Callable[[], object]) -> int:
    """What a forward pass leaves allocated, its result included."""
    if card.place.type != "cuda":
        return 0
    before = torch.cuda.memory_allocated()
    result = forward()
    kept = torch.cuda.memory_allocated() - before
    del result
    return kept


def _time_in_turns(card: Card, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Not in CUDA graphs: some peers sync with the host."""
    samples_us: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(_ROUNDS):
        for name in shuffler.sample(list(calls), len(calls)):
            samples_us[name].append(_step_us(card, calls[name]))
    return {name: median(samples) for name, samples in samples_us.items()}


def _step_us(card: Card, call: Callable[[], object]) -> float:
    call()
    if card.place.type != "cuda":
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(_CALLS):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / _CALLS


def memory_table(report: Report) -> tuple[list[str], list[list[object]]]:
    """Each contender's memory between the passes, and the errors of its gradients."""
    rows = [row for row in report.rows if row.case["passes"] == "both"]
    columns = [*list(rows[0].case)[:-1], "layer", "MiB kept", *(f"{g} error" for g in GRADIENTS)]
    return columns, [
        [*list(row.case.values())[:-1], name, kept / _MIB]
        + [f"{error:.2e}" for error in row.details["errors"][name]]
        for row in rows
        for name, kept in row.details["kept_bytes"].items()
    ]
