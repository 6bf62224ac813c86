"""`--sampler tpe`: Optuna's TPE over a config's fields, held to the legal, untried configs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import TPESampler
from optuna.study import Study
from optuna.trial import FrozenTrial

from moetune.spec import Config
from moetune.tuner.search.samplers.uniform import UniformSampler
from moetune.tuner.search.space import Point, Space, with_choice

# An open trial is never ranked again, so with more of them TPE would learn too late.
_MAX_OPEN = 8


class _Field:
    """A field's values in order. TPE samples a position among them, its level."""

    def __init__(self, name: str, choices: Sequence[Config]) -> None:
        self._name = name
        self.parameter = f"level of {name}"
        self.values = sorted({self._value(choice) for choice in choices})
        self.levels = np.array([self.level(choice) for choice in choices])

    def _value(self, choice: Config) -> tuple[bool, int | str]:
        value = choice.get(self._name, "")
        return isinstance(value, str), value  # numbers sort before texts

    def level(self, choice: Config) -> int:
        """A value that no choice has takes the next one's."""
        return min(bisect_left(self.values, self._value(choice)), len(self.values) - 1)


class TpeSampler(UniformSampler):
    """Takes the untried config nearest to the one that TPE suggests. It starts at random."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._tpe = TPESampler(seed=seed)
        self._fields = [
            [field for name in names if len((field := _Field(name, choices[:count])).values) > 1]
            for names, choices, count in zip(
                space.fields, space.choices, space.offered, strict=True
            )
        ]
        self._levels: dict[str, BaseDistribution] = {
            field.parameter: IntDistribution(0, len(field.values) - 1)
            for fields in self._fields
            for field in fields
        }

    def shortfall(self, n: int) -> int:
        return super().shortfall(min(n, _MAX_OPEN))

    def distributions(self) -> dict[str, BaseDistribution]:
        return super().distributions() | self._levels

    def params_of(self, point: Point) -> dict[str, int]:
        params = super().params_of(point)
        for fields, choices, i in zip(self._fields, self.space.choices, point, strict=True):
            params |= {field.parameter: field.level(choices[i]) for field in fields}
        return params

    def _choose(self, study: Study, trial: FrozenTrial) -> Point | None:
        suggested = self._tpe.sample_relative(study, trial, self._levels)
        for point in self._near(suggested) if suggested else ():
            if not self.is_taken(point):
                return point
        return super()._choose(study, trial)

    def _near(self, levels: dict[str, int]) -> Iterator[Point]:
        """The nearest point, and its changes in one part from the least to the greatest."""
        distances = [np.zeros(count) for count in self.space.offered]
        for distance, fields in zip(distances, self._fields, strict=True):
            for field in fields:
                distance += np.abs(field.levels - levels[field.parameter]) / len(field.values)
        nearest = tuple(int(distance.argmin()) for distance in distances)
        changes = [
            (extra, part, i)
            for part, distance in enumerate(distances)
            for i, extra in enumerate((distance - distance.min()).tolist())
        ]
        return (with_choice(nearest, part, i) for _, part, i in sorted(changes))
