"""`--sampler random`. Optuna's own draws with replacement, which would repeat trials."""

import random
from itertools import product

from optuna.study import Study
from optuna.trial import FrozenTrial

from moetune.tuner.search.samplers.base import SpaceSampler
from moetune.tuner.search.space import Point, Space

_DRAWS = 32  # if all of these are taken, so few points are left that they can be listed


class UniformSampler(SpaceSampler):
    """Every untried combination of the parts' choices is equally likely."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space)
        self._random = random.Random(seed)
        self._untaken = space.size

    def mark_open(self, point: Point) -> None:
        if self.space.offers(point) and not self.is_taken(point):
            self._untaken -= 1
        super().mark_open(point)

    def shortfall(self, n: int) -> int:
        return min(n - len(self._open), self._untaken)

    def _choose(self, study: Study, trial: FrozenTrial) -> Point | None:
        for _ in range(_DRAWS):
            point = tuple(map(self._random.randrange, self.space.offered))
            if not self.is_taken(point):
                return point
        left = [p for p in product(*map(range, self.space.offered)) if not self.is_taken(p)]
        return self._random.choice(left) if left else None
