"""What a search borrows: stored winners of similar layers, and its fellow searches' trials."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moetune.spec import TARGETS, Config, Key, device_id
from moetune.tuner.search.part import Part
from moetune.tuner.search.priors import family
from moetune.tuner.search.tiles import Floats, combine

Known = tuple[Key, Config, float | None]  # a winner and its latency; None if it was imported

_WINNERS = 3
_MAX_DISTANCE = 3.0
_HALVING_OCTAVES = 2.0  # of token count, over which the errors' correlation halves
_MAX_BORROWED = 0.7


def nearest_winners(key: Key, known: Iterable[Known]) -> list[tuple[Config, float]]:
    """The configs that won on the most similar layers, each with a weight from 0 to 1."""
    kin = {target for target in TARGETS if family(target) == family(key.target)}
    dtypes = {"bf16", "fp16"} if key.dtype in ("bf16", "fp16") else {key.dtype}
    distances: dict[Config, float] = {}
    for other, config, latency_us in known:
        if other.dtype in dtypes and other.target in kin and other.op == key.op:
            distance = _distance(key, other) + 0.3 * (latency_us is None)
            if distance < distances.get(config, _MAX_DISTANCE):
                distances[config] = distance
    nearest = heapq.nsmallest(_WINNERS, distances, key=distances.__getitem__)
    return [(config, 1 - distances[config] / _MAX_DISTANCE) for config in nearest]


def _distance(a: Key, b: Key) -> float:
    """Rows per expert decide the tile, more than the matrices' sizes or the GPU do."""
    top_k = (b.top_k or 1) / a.top_k if a.top_k and b.top_k else 1
    distance = abs(math.log2(top_k * b.tokens * a.experts / (a.tokens * b.experts)))
    if distance >= _MAX_DISTANCE:
        return distance
    distance += 0.3 * abs(math.log2(b.experts / a.experts)) + 0.5 * abs(math.log2(b.ffn / a.ffn))
    distance += 0.5 * abs(math.log2(b.hidden / a.hidden)) if a.hidden and b.hidden else 0.4
    others = (a.target != b.target) + (a.routing != b.routing) + (a.activation != b.activation)
    others += a.target == "native" and a.variant != b.variant
    return distance + 0.8 * (device_id(a.device) != device_id(b.device)) + 0.2 * others


def winner_hints(part: Part, winners: Sequence[tuple[Config, float]]) -> Floats:
    """Changes to the prior that move winners to the front, and their likes a little way."""
    hints = np.zeros(len(part.choices))
    for config, weight in winners:
        if (i := part.find(config)) is not None:
            nearby = -0.5 * weight * float(part.error.min()) * part.likeness(i)
            nearby[i] += 3 * nearby[i] - weight * (part.log_us[i] - part.log_us.min())
            hints = np.minimum(hints, nearby)
    return hints


class Board:
    """Where the searches of one shape post what they have learnt, by choice."""

    def __init__(
        self, tokens: Sequence[int], choices: Iterable[Config], compile_cost: float
    ) -> None:
        self.compile_cost = compile_cost
        self._columns = {choice: i for i, choice in enumerate(dict.fromkeys(choices))}
        # One more column takes the choices that arrive later, and is never read.
        self.errors = np.zeros((len(tokens), len(self._columns) + 1))
        self.compiled = np.zeros(len(self._columns) + 1, dtype=bool)
        octaves = np.log2(tokens)
        weights = 0.5 ** (np.abs(octaves - octaves[:, None]) / _HALVING_OCTAVES)
        np.fill_diagonal(weights, 0)
        # The nearest token counts speak for the rest.
        nearest = weights.max(axis=1, keepdims=True)
        total = np.maximum((weights**3).sum(axis=1, keepdims=True), 1e-12)
        self.weights = np.minimum(nearest, _MAX_BORROWED) * weights**3 / total

    def columns(self, choices: Iterable[Config]) -> NDArray[np.intp]:
        return np.array([self._columns.get(choice, -1) for choice in choices], dtype=np.intp)


@dataclass
class Seat:
    """One search's place at a board."""

    board: Board
    row: int
    columns: NDArray[np.intp]  # of the search's choices

    def post(self, errors: Floats, tried: NDArray[np.bool_]) -> None:
        board = self.board
        board.errors[self.row, self.columns] = errors
        board.compiled[self.columns[tried]] = True
        board.errors[self.row, -1], board.compiled[-1] = 0, False

    def hints(self) -> Floats:
        hints: Floats = combine(self.board.weights[self.row], self.board.errors)[self.columns]
        return hints

    def log_costs(self) -> Floats:
        """Of trying each choice, in trials."""
        return math.log1p(self.board.compile_cost) * ~self.board.compiled[self.columns]
