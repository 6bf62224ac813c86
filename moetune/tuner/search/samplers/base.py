"""What the samplers share: a trial's parameters, and the record of what has been asked and told."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import Any

from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from moetune.errors import MoetuneError
from moetune.spec import Config
from moetune.tuner.search.space import Point, Space


class SpaceSampler(BaseSampler):
    """A trial has a parameter for each part of a config: the index of its choice.

    Many trials are open at once, so that their kernels compile in parallel.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self._open: dict[Point, None] = {}  # asked and not yet told, oldest first
        self._latencies_us: dict[Point, float] = {}  # told; infinite for a failure

    @abstractmethod
    def shortfall(self, n: int) -> int:
        """How many more trials must be asked for `shortlist(n)`. Fewer as the space runs out."""

    @abstractmethod
    def _choose(self, study: Study, trial: FrozenTrial) -> Point | None:
        """A point that is not taken, if any is left."""

    def shortlist(self, n: int) -> list[Point]:
        """Up to `n` open trials, in the order in which they should be measured."""
        return list(islice(self._open, n))

    def leaders(self) -> Iterator[Point]:
        """Combinations of the parts' best choices, best first. They may never have been tried."""
        return iter(())

    def challengers(self, margin: float, chance: float) -> Iterator[Point]:
        """Untold points with this chance of beating the best by this fraction, best first."""
        raise NotImplementedError("only a model knows what an untried point may gain")

    def locate(self, config: Config) -> Point:
        return self.space.locate(config)

    def mark_open(self, point: Point) -> None:
        """Optuna asks no sampler about an enqueued trial, or in a space of one point."""
        self._open[point] = None

    def is_taken(self, point: Point) -> bool:
        return point in self._open or point in self._latencies_us

    def distributions(self) -> dict[str, BaseDistribution]:
        parts = zip(self.space.names, self.space.choices, strict=True)
        return {name: IntDistribution(0, len(choices) - 1) for name, choices in parts}

    def params_of(self, point: Point) -> dict[str, int]:
        return dict(zip(self.space.names, point, strict=True))

    def point_of(self, params: Mapping[str, Any]) -> Point:
        return tuple(params[name] for name in self.space.names)

    def _learn(self, point: Point, latency_us: float) -> None:
        """Called after each trial is told."""

    def _fastest(self) -> Point | None:
        fastest = min(self._latencies_us, key=self._latencies_us.__getitem__, default=None)
        return fastest if fastest and self._latencies_us[fastest] < inf else None

    # Optuna calls the rest.

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions()

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if (point := self._choose(study, trial)) is None:
            raise MoetuneError("every config has been tried")
        self.mark_open(point)
        return self.params_of(point)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise MoetuneError(f"{param_name} is not a part of the config")

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        point = self.point_of(trial.params)
        self._open.pop(point, None)
        self._latencies_us[point] = values[0] if values and state == TrialState.COMPLETE else inf
        self._learn(point, self._latencies_us[point])
