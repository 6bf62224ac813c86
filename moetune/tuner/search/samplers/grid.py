"""`--sampler grid`: the exhaustive sweep. Optuna's own cannot leave out illegal combinations."""

from collections import deque
from collections.abc import Iterator
from itertools import filterfalse, islice
from math import inf

from optuna.study import Study
from optuna.trial import FrozenTrial

from moetune.tuner.search.samplers.base import SpaceSampler
from moetune.tuner.search.space import Point, Space, with_choice


class GridSampler(SpaceSampler):
    """Tries every choice of every part once, with the other parts held at the base config's.

    The parts' times add up, so that finds each part's best without trying their combinations.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        several_parts = len(space.names) > 1
        self._hold(space.locate(space.base) if several_parts else (0,))

    def _hold(self, point: Point) -> None:
        """The parts take turns, so that a sweep which is cut short has seen some of each."""
        self._held, counts = point, self.space.offered
        changes = (
            with_choice(point, part, i)
            for i in range(max(counts))
            for part, count in enumerate(counts)
            if i < count
        )
        self._queue = deque(dict.fromkeys(changes))

    def _untaken(self) -> Iterator[Point]:
        while self._queue and self.is_taken(self._queue[0]):
            self._queue.popleft()
        return filterfalse(self.is_taken, self._queue)

    def shortfall(self, n: int) -> int:
        return len(list(islice(self._untaken(), max(n - len(self._open), 0))))

    def _choose(self, study: Study, trial: FrozenTrial) -> Point | None:
        return next(self._untaken(), None)

    def _learn(self, point: Point, latency_us: float) -> None:
        # A held choice that is broken would fail every trial of the other parts.
        if self._latencies_us.get(self._held) == inf and (working := self._fastest()):
            self._hold(working)

    def leaders(self) -> Iterator[Point]:
        best = []
        for part, count in enumerate(self.space.offered):
            times_us = {
                i: self._latencies_us.get(with_choice(self._held, part, i), inf)
                for i in (self._held[part], *range(count))
            }
            best.append(min(times_us, key=times_us.__getitem__))
        yield tuple(best)
