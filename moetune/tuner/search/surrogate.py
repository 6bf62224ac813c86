"""A Gaussian process on how far each choice's log time lies from its prior.

A layer's time is the sum of its parts', so a trial observes a weighted sum of one choice per part,
plus an offset that all trials share. The Cholesky factor grows by a row with each trial.
"""

import math
from collections.abc import Sequence

import numpy as np

from moetune.tuner.search.columns import Floats, combine
from moetune.tuner.search.part import Part
from moetune.tuner.search.space import Point

# Two things are unknown: the noise of a trial's log time, and by what factor the priors are worse
# than assumed. These are the pairs considered and their odds, which the trials revise.
_NOISES, _DOUBTS = (
    a.ravel() for a in np.meshgrid(0.006 * 1.4 ** np.arange(-1, 6), 2.0 ** np.arange(4))
)
_LOG_ODDS = -0.5 * (np.log(_NOISES / 0.006) / 0.6) ** 2 - 2 * np.log2(_DOUBTS)
_REVIEWS = (6, 12, 24, 48, 96)  # after this many trials, the likeliest pair is adopted
_OFFSET_VARIANCE = 1.0
# A disturbed measurement is only ever too slow. It must not condemn the configs that resemble it.
_OUTLIER_ODDS = 0.1
_OUTLIER_SIZE = 0.3
_LEAST_TRUST = 0.25
_MAX_SURPRISE = 3.0  # standard deviations
_MAX_PENALTY = 5.0
# Bounds the time of a step and the memory; beyond it, only the fastest trials are modelled.
_CAPACITY = 256


class Surrogate:
    """All parts' choices lie end to end in one vector; `spans` says where."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._trials: list[tuple[Point, float]] = []
        self._log_odds = _LOG_ODDS.copy()
        self._level = int(_LOG_ODDS.argmax())
        self.rebuild()

    def rebuild(self) -> None:
        """Start again from the parts as they are now, taking the fastest trials first."""
        self.noise, self._gain = float(_NOISES[self._level]), float(_DOUBTS[self._level] ** 2)
        self._starts = np.cumsum([0, *(len(part.choices) for part in self._parts)])
        self.spans = [slice(a, b) for a, b in zip(self._starts, self._starts[1:], strict=False)]
        self.variance = np.concatenate(
            [*(self._gain * part.variance for part in self._parts), [_OFFSET_VARIANCE]]
        )
        self.errors = np.zeros(len(self.variance))  # posterior means; the offset comes last
        self._factor = np.empty((_CAPACITY, len(self.variance)))
        self._inverse = np.zeros((_CAPACITY, _CAPACITY))
        self._places = np.empty((_CAPACITY, len(self._parts) + 1), dtype=int)
        self._weights = np.empty(self._places.shape)
        self._observed = np.empty(_CAPACITY)
        self._count = 0
        for trial in sorted(self._trials, key=lambda trial: trial[1])[: _CAPACITY * 3 // 4]:
            self._update(*trial)

    def observe(self, point: Point, latency_us: float) -> None:
        """Learn from a trial. A failed one has an infinite latency."""
        self._trials.append((point, latency_us))
        miss, variance = self._update(point, latency_us)
        # A trial far faster than expected shows that earlier ones were the outliers.
        outdated = self._count == _CAPACITY or miss < -_MAX_SURPRISE * math.sqrt(
            variance + self.noise**2
        )
        if math.isfinite(miss) and self._count > 1:
            sound, disturbed = _densities(miss, variance * _DOUBTS**2 / self._gain + _NOISES**2)
            self._log_odds += np.log(sound + disturbed + 1e-3)
        if len(self._trials) in _REVIEWS and self._log_odds.argmax() != self._level:
            self._level, outdated = int(self._log_odds.argmax()), True
        if outdated:
            self.rebuild()

    def _update(self, point: Point, latency_us: float) -> tuple[float, float]:
        """Returns by how much the prediction missed, and its variance without the noise."""
        n = self._count
        if n == 0 and math.isinf(latency_us):
            return math.inf, _OFFSET_VARIANCE
        times_us = np.array([part.time_us[i] for part, i in zip(self._parts, point, strict=True)])
        places = self._starts + np.array([*point, 0])
        weights = np.append(times_us / times_us.sum(), 1)
        rows = [
            w * self._gain * part.covariance(i)
            for w, part, i in zip(weights, self._parts, point, strict=False)
        ]
        overlap = self._factor[:n, places] @ weights
        covariance = np.concatenate([*rows, [_OFFSET_VARIANCE]]) - combine(
            overlap, self._factor[:n]
        )
        doubt = max(float(covariance[places] @ weights), 0)
        self._observed[n] = math.log(latency_us / times_us.sum())
        missed = float(self._observed[n] - self.errors[places] @ weights)
        miss, variance = missed, doubt + self.noise**2
        if n and miss > 0:
            miss = min(miss, _MAX_SURPRISE * math.sqrt(variance))
            sound, disturbed = _densities(miss, np.array(variance))
            variance /= max(float(sound / (sound + disturbed)), _LEAST_TRUST)
        root = math.sqrt(variance)
        self._factor[n] = covariance / root
        self._inverse[n, :n] = -combine(overlap, self._inverse[:n, :n]) / root
        self._inverse[n, n] = 1 / root
        self._places[n], self._weights[n] = places, weights
        self.errors += covariance * (miss / variance)
        self.variance -= self._factor[n] ** 2
        self._count += 1
        return missed, doubt

    def errors_given(self, hints: Floats) -> Floats:
        """The posterior means, had the prior means been `hints` rather than zero."""
        n = self._count
        hinted = (hints[self._places[:n]] * self._weights[:n]).sum(axis=1)
        explained = combine(combine(hinted, self._inverse[:n, :n].T), self._factor[:n])
        return self.errors + hints - explained

    def penalties(self, errors: Floats) -> Floats:
        """For a choice whose every trial was slower than `errors` explain: by how much at least.

        Discounting such trials spares the choice's likes. It must not make the choice itself lead.
        """
        places, weights = self._places[: self._count], self._weights[: self._count]
        left = self._observed[: self._count] - (errors[places] * weights).sum(axis=1)
        beyond = np.clip(left - 2 * self.noise, 0, _MAX_PENALTY)[:, None] / weights
        penalties = np.full(len(errors), np.inf)
        np.minimum.at(penalties, places.ravel(), np.minimum(beyond, _MAX_PENALTY).ravel())
        return np.where(np.isinf(penalties), 0, penalties)

    def spread(self, part: int, i: int) -> Floats:
        """The standard deviation of each choice's log time less that of choice `i`."""
        factor = self._factor[: self._count, self.spans[part]]
        covariance = self._gain * self._parts[part].covariance(i) - combine(factor[:, i], factor)
        variance = self.variance[self.spans[part]]
        spread: Floats = np.sqrt(np.maximum(variance + variance[i] - 2 * covariance, 1e-10))
        return spread


def _densities(miss: float, variance: Floats) -> tuple[Floats, float]:
    """How likely such a miss is from a sound trial, and from a disturbed one."""
    sound = np.exp(-(miss**2) / (2 * variance)) / np.sqrt(2 * math.pi * variance)
    if miss <= 0:
        return sound, 0.0
    return sound, _OUTLIER_ODDS * math.exp(-miss / _OUTLIER_SIZE) / _OUTLIER_SIZE
