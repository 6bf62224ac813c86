"""A Gaussian process on how far each choice's log time lies from its prior.

A layer's time is the sum of its parts', so a trial observes a weighted sum of one choice per part,
plus an offset that all trials share. The Cholesky factor grows by a row with each trial.
"""

import math
from collections.abc import Sequence

import numpy as np

from moetune.tuner.search.part import Part
from moetune.tuner.search.tiles import Floats, combine

Bundle = tuple[int, ...]  # a whole config: the index of its choice in each part

# The levels of noise in log time that the trials choose among, and the belief in each beforehand.
_NOISES = 0.006 * 1.4 ** np.arange(-1, 6)
_NOISE_LOG_ODDS = -0.5 * np.log(_NOISES / 0.006) ** 2 / 0.6**2
_NOISE_REVIEWS = (12, 24, 48, 96)  # trial counts
_OFFSET_VARIANCE = 1.0
# A disturbed measurement is only ever too slow. It must not condemn the configs that resemble it.
_OUTLIER_ODDS = 0.1
_OUTLIER_SIZE = 0.3
_LEAST_TRUST = 0.25
_MAX_SURPRISE = 3.0  # standard deviations
# Bounds the time of a step and the memory; beyond it, only the fastest trials are modelled.
_CAPACITY = 256


class Surrogate:
    """All parts' choices lie end to end in one vector; `spans` says where."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._trials: list[tuple[Bundle, float]] = []
        self.noise = float(_NOISES[_NOISE_LOG_ODDS.argmax()])
        self._noise_log_odds = _NOISE_LOG_ODDS.copy()
        self.rebuild()

    def rebuild(self) -> None:
        """Start again from the parts as they are now, taking the fastest trials first."""
        self._starts = np.cumsum([0, *(len(part.choices) for part in self._parts)])
        self.spans = [slice(a, b) for a, b in zip(self._starts, self._starts[1:], strict=False)]
        self.variance = np.concatenate(
            [*(part.variance for part in self._parts), [_OFFSET_VARIANCE]]
        )
        self.errors = np.zeros(len(self.variance))  # posterior means; the offset comes last
        self._factor = np.empty((_CAPACITY, len(self.variance)))
        self._inverse = np.zeros((_CAPACITY, _CAPACITY))
        self._places = np.empty((_CAPACITY, len(self._parts) + 1), dtype=int)
        self._weights = np.empty(self._places.shape)
        self._count = 0
        for trial in sorted(self._trials, key=lambda trial: trial[1])[: _CAPACITY * 3 // 4]:
            self._update(*trial)

    def observe(self, bundle: Bundle, latency_us: float) -> None:
        """Learn from a trial. A failed one has an infinite latency."""
        self._trials.append((bundle, latency_us))
        miss, variance = self._update(bundle, latency_us)
        # A trial far faster than expected shows that earlier ones were the outliers.
        outdated = self._count == _CAPACITY or miss < -_MAX_SURPRISE * math.sqrt(
            variance + self.noise**2
        )
        if math.isfinite(miss):
            sound, disturbed = _densities(miss, variance + _NOISES**2)
            self._noise_log_odds += np.log(sound + disturbed + 1e-3)
        noise = float(_NOISES[self._noise_log_odds.argmax()])
        if len(self._trials) in _NOISE_REVIEWS and noise != self.noise:
            self.noise, outdated = noise, True
        if outdated:
            self.rebuild()

    def _update(self, bundle: Bundle, latency_us: float) -> tuple[float, float]:
        """Returns by how much the prediction missed, and its variance without the noise."""
        n = self._count
        if n == 0 and math.isinf(latency_us):
            return math.inf, _OFFSET_VARIANCE
        times_us = np.array([part.time_us[i] for part, i in zip(self._parts, bundle, strict=True)])
        places = self._starts + np.array([*bundle, 0])
        weights = np.append(times_us / times_us.sum(), 1)
        rows = [
            w * part.covariance(i) for w, part, i in zip(weights, self._parts, bundle, strict=False)
        ]
        overlap = self._factor[:n, places] @ weights
        covariance = np.concatenate([*rows, [_OFFSET_VARIANCE]]) - combine(
            overlap, self._factor[:n]
        )
        doubt = max(float(covariance[places] @ weights), 0)
        missed = math.log(latency_us / times_us.sum()) - float(self.errors[places] @ weights)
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

    def spread(self, part: int, i: int) -> Floats:
        """The standard deviation of each choice's log time less that of choice `i`."""
        factor = self._factor[: self._count, self.spans[part]]
        covariance = self._parts[part].covariance(i) - combine(factor[:, i], factor)
        variance = self.variance[self.spans[part]]
        spread: Floats = np.sqrt(np.maximum(variance + variance[i] - 2 * covariance, 1e-10))
        return spread


def _densities(miss: float, variance: Floats) -> tuple[Floats, float]:
    """How likely such a miss is from a sound trial, and from a disturbed one."""
    sound = np.exp(-(miss**2) / (2 * variance)) / np.sqrt(2 * math.pi * variance)
    if miss <= 0:
        return sound, 0.0
    return sound, _OUTLIER_ODDS * math.exp(-miss / _OUTLIER_SIZE) / _OUTLIER_SIZE
