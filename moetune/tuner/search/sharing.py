"""What the searches of one shape's token counts learn from each other."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moetune.spec import Config
from moetune.tuner.search.columns import Floats, combine

_HALVING_OCTAVES = 2.0  # of token count, over which the errors' correlation halves
_MAX_BORROWED = 0.7


class SharedFindings:
    """For each token count and choice, the prior's error; and which choices are compiled."""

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
class FindingsRow:
    """One search's row of the shared findings."""

    shared: SharedFindings
    row: int
    columns: NDArray[np.intp]  # of the search's choices

    def post(self, errors: Floats, tried: NDArray[np.bool_]) -> None:
        shared = self.shared
        shared.errors[self.row, self.columns] = errors
        shared.compiled[self.columns[tried]] = True
        shared.errors[self.row, -1], shared.compiled[-1] = 0, False

    def hints(self) -> Floats:
        """What the other token counts suggest that this one's errors are."""
        hints: Floats = combine(self.shared.weights[self.row], self.shared.errors)[self.columns]
        return hints

    def log_costs(self) -> Floats:
        """Of trying each choice, in trials."""
        return math.log1p(self.shared.compile_cost) * ~self.shared.compiled[self.columns]
