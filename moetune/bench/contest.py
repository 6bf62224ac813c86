"""One case of a benchmark: check each contender's output, then time them all in turns."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any, TypeVar

import torch

from moetune.errors import MoetuneError
from moetune.spec import Device, Shape
from moetune.tuner.workers.cuda import Card, Graph
from moetune.tuner.workers.messages import describe

OURS = "moetune"
ROUNDS = 21
_WARM_ROUNDS = 3
_L2_MULTIPLE = 8
_MAX_CALLS = 16

Inputs = TypeVar("Inputs")
Call = Callable[[], Any]


class UnsupportedError(Exception):
    """A peer that has nothing to run for this case."""


def require_plain_swiglu(shape: Shape) -> None:
    if shape.activation != "silu" or shape.weights.scaled:
        raise UnsupportedError("it is set up for 16-bit SwiGLU experts")
    if shape.ep_size > 1:
        raise UnsupportedError("it takes no expert map")


@dataclass
class Outcome:
    """By contender."""

    latency_us: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # above the inputs, in one call
    skipped: dict[str, str] = field(default_factory=dict)


def calls_per_graph(device: Device, call_bytes: float) -> int:
    """Enough calls, each on tensors of its own, to outgrow the L2 cache and the timer's step."""
    return min(_MAX_CALLS, math.ceil(_L2_MULTIPLE * device.l2_bytes / call_bytes))


def seeded_normal(card: Card, dtype: str) -> Callable[..., torch.Tensor]:
    """`torch.randn` on the card, in bf16 or fp16, giving the same values in every run."""
    generator = torch.Generator(card.place).manual_seed(0)
    kind = torch.float16 if dtype == "fp16" else torch.bfloat16
    return partial(torch.randn, generator=generator, dtype=kind, device=card.place)


def compete(
    card: Card,
    contenders: Mapping[str, Callable[[Inputs], Call]],
    inputs: Sequence[Inputs],
    error_of: Callable[[Any], float],
    tolerance: float,
    rounds: int = ROUNDS,
) -> Outcome:
    """Each contender binds each of `inputs` to a call; `error_of` judges the last call's output.

    A peer that fails or is wrong is named and left out. If a kernel of ours does, the run ends.
    """
    outcome, graphs = Outcome(), {}
    for name, bind in contenders.items():
        try:
            calls = [bind(one) for one in inputs]
            calls[-1]()  # compiles
            peak_bytes = _peak_bytes(card, calls[-1])
            graph = capture(card, calls)
            graph.replay()
            if not (error := error_of(graph.output)) <= tolerance:
                raise MoetuneError(f"its output is off by {error:.3g}, above {tolerance:g}")
        except Exception as failure:
            ours = isinstance(failure, MoetuneError | UnsupportedError)
            reason = str(failure) if ours else describe(failure)
            if name.startswith(OURS):
                raise MoetuneError(f"{name} was not timed: {reason}") from failure
            outcome.skipped[name] = reason
            continue
        graphs[name], outcome.error[name], outcome.peak_bytes[name] = graph, error, peak_bytes
    timed = time_in_turns(card, list(graphs.values()), rounds)
    for name, samples_us in zip(graphs, timed, strict=True):
        graphs[name].replay()
        if not error_of(graphs[name].output) <= tolerance:
            raise MoetuneError(f"{name} was right before its timing and wrong after it")
        outcome.latency_us[name] = median(samples_us) / len(inputs)
    return outcome


def capture(card: Card, calls: Sequence[Call]) -> Graph:
    """`Card.capture`, but a call that raises does not leave the stream capturing."""
    failures: list[Exception] = []

    def run_all() -> Any:
        try:
            for call in calls[:-1]:
                call()
            return calls[-1]()
        except Exception as failure:
            failures.append(failure)
            return None

    graph = card.capture([run_all])
    if failures:
        raise failures[0]
    return graph


def time_in_turns(card: Card, graphs: Sequence[Graph], rounds: int = ROUNDS) -> list[list[float]]:
    """Each graph's time in each round. The order is shuffled, so that drift favours nobody."""
    samples_us: list[list[float]] = [[] for _ in graphs]
    shuffler = random.Random(0)
    card.time_us([*graphs] * _WARM_ROUNDS)
    for _ in range(rounds):
        order = shuffler.sample(range(len(graphs)), len(graphs))
        for i, sample_us in zip(order, card.time_us([graphs[i] for i in order]), strict=True):
            samples_us[i].append(sample_us)
    return samples_us


def _peak_bytes(card: Card, call: Call) -> int:
    if card.place.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
