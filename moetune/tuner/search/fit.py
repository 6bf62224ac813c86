"""Fit a prior to recorded sweeps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import combinations_with_replacement

import numpy as np

from moetune.errors import IllegalConfigError, InputError
from moetune.formats.sweep import Sweep
from moetune.spec import Device, Shape
from moetune.spec.devices import cautious_device
from moetune.targets import get_target
from moetune.targets.tiles import TileFeatures
from moetune.tuner.search.columns import Floats, Kernel, KernelColumns, kernels_of
from moetune.tuner.search.cost import Constants, predict
from moetune.tuner.search.priors import REGIMES, Prior, platform, regimes, settings

# A search needs the fast configs in order, and of the slow ones only that they are slow.
_NEAR_BEST = 0.15
_SLOW = 0.5
_FAST_KEPT = 400
_SLOW_STRIDE = 3
_FEWEST_CONFIGS = 4
_LEAST_SHARE = 0.1  # of the layer's time; dividing by less would magnify the noise
_OUTLIER = 0.1
# Chosen by leaving shapes out: with few sweeps, a close fit carries over badly.
_CONSTANT_STIFFNESS = 0.03
_EFFECT_STIFFNESS = 0.5
_LEVEL_WEIGHT = 0.2
_ITERATIONS = 10
_SMALLEST_EFFECT = 5e-4


@dataclass(frozen=True)
class _Problem:
    """A layer's times at one token count, as one kernel's config varies."""

    tiles: KernelColumns
    fixed: Sequence[KernelColumns]  # the other kernels' configs
    device: Device
    shape: Shape
    tokens: int
    log_us: Floats

    def errors(self, constants: Constants) -> Floats:
        return np.asarray(self.log_us - np.log(sum(self._times_us(constants))))

    def share(self, constants: Constants) -> float:
        """The varied kernel's share of the layer's time."""
        times_us = [time_us.min() for time_us in self._times_us(constants)]
        return max(float(times_us[0] / sum(times_us)), _LEAST_SHARE)

    def _times_us(self, constants: Constants) -> list[Floats]:
        layer = (self.device, self.shape, self.tokens, constants)
        return [predict(tiles, *layer).time_us for tiles in (self.tiles, *self.fixed)]

    def weights(self, errors: Floats) -> Floats:
        """Large for configs that are fast, or that the model wrongly takes to be. They sum to 1."""
        predicted = self.log_us - errors
        excess = np.minimum(self.log_us - self.log_us.min(), predicted - predicted.min())
        weights = 1 / (1 + (excess / _NEAR_BEST) ** 2) / (1 + (excess / _SLOW) ** 2)
        # A disturbed measurement is far too slow, and must not pull the fit.
        typical = np.median(errors[weights >= np.quantile(weights, 0.8)])
        weights /= (
            1 + (np.maximum(errors - typical, 0) / (_OUTLIER + predicted - predicted.min())) ** 4
        )
        return np.asarray(weights / weights.sum())


def fit_priors(sweeps: Sequence[Sweep]) -> dict[str, Prior]:
    """A prior for each family of kernels among the sweeps."""
    names = sorted({_features(sweep).priors for sweep in sweeps})
    return {name: fit_prior([s for s in sweeps if _features(s).priors == name]) for name in names}


def _features(sweep: Sweep) -> TileFeatures:
    if (features := get_target(sweep.target).tile_features) is None:
        raise InputError(f"the {sweep.target} target has no tile features, so it has no priors")
    return features


def fit_prior(sweeps: Sequence[Sweep]) -> Prior:
    """A prior from sweeps of one family of kernels. The same sweeps give the same prior."""
    problems = [found for s in sweeps for tokens in s.tokens for found in _problems(s, tokens)]
    if not problems:
        return Prior()
    constants = _fit_constants([problem for problem in problems if problem.tiles.gemms])
    platforms = sorted({platform(problem.device, problem.shape) for problem in problems})
    return Prior(constants, _fit_effects(problems, constants), tuple(platforms))


def _problems(sweep: Sweep, tokens: int) -> Iterator[_Problem]:
    device, features = cautious_device(sweep.device), _features(sweep)
    rows: list[tuple[Mapping[str, Kernel], float]] = []  # fastest first
    for config, latency_us in sorted(sweep.latencies_us(tokens).items(), key=lambda row: row[1]):
        with suppress(IllegalConfigError):  # the model says nothing of such a row
            rows.append((kernels_of(features, config, device, sweep.shape), latency_us))
    for name in dict.fromkeys(name for kernels, _ in rows for name in kernels):
        series = defaultdict(list)
        for kernels, latency_us in rows:
            if name in kernels:
                others = tuple(kernel for other, kernel in kernels.items() if other != name)
                series[others].append((kernels[name], latency_us))
        for others, ranked in series.items():
            if len(ranked) >= _FEWEST_CONFIGS:
                kept = ranked[:_FAST_KEPT] + ranked[_FAST_KEPT::_SLOW_STRIDE]
                varied = KernelColumns([kernel for kernel, _ in kept])
                fixed = [KernelColumns([kernel]) for kernel in others]
                log_us = np.log([latency_us for _, latency_us in kept])
                yield _Problem(varied, fixed, device, sweep.shape, tokens, log_us)


def _centred(values: Floats, weights: Floats, level: float = 0.0) -> Floats:
    """Rows of a least-squares system in which only `level` of a common offset counts."""
    scaled: Floats = (values - (1 - level) * (values @ weights)[..., None]) * np.sqrt(weights)
    return scaled


def _fit_constants(problems: Sequence[_Problem]) -> Constants:
    """Damped Gauss-Newton steps on the constants' logarithms, held near their defaults."""
    start = np.log(astuple(Constants()))
    logs, identity, nudge = start.copy(), np.eye(len(start)), 1e-4
    for _ in range(_ITERATIONS):
        curvature = _CONSTANT_STIFFNESS**2 * identity
        slope = _CONSTANT_STIFFNESS**2 * (start - logs)
        nudged = [Constants(*np.exp(logs + nudge * axis)) for axis in identity]
        for problem in problems:
            errors = problem.errors(Constants(*np.exp(logs)))
            weights = problem.weights(errors)
            gains = np.array([errors - problem.errors(constants) for constants in nudged]) / nudge
            gains = _centred(gains, weights, _LEVEL_WEIGHT)
            curvature += gains @ gains.T
            slope += gains @ _centred(errors, weights, _LEVEL_WEIGHT)
        step = np.linalg.solve(curvature, slope)
        logs += 0.7 * step / max(1.0, 2 * np.abs(step).max())
    return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))


def _fit_effects(
    problems: Sequence[_Problem], constants: Constants
) -> dict[str, tuple[float, ...]]:
    """Ridge regression of the model's errors on pairs of settings, in each regime."""
    present = [settings(problem.tiles, problem.shape) for problem in problems]
    varied = _varied({setting for found in present for setting in found})
    marks = [_pair_marks({s: found[s] for s in found if s in varied}) for found in present]
    index = {pair: i for i, pair in enumerate(sorted({pair for found in marks for pair in found}))}
    size = len(index) * len(REGIMES)
    curvature, slope = _EFFECT_STIFFNESS * np.eye(size), np.zeros(size)
    for problem, found in zip(problems, marks, strict=True):
        errors = problem.errors(constants)
        weights = problem.weights(errors)
        rows = np.zeros((len(index), problem.tiles.size))
        rows[[index[pair] for pair in found]] = list(found.values())
        rows = _centred(rows, weights)
        gates = regimes(problem.tiles, problem.device, problem.shape, problem.tokens)
        curvature += np.kron(rows @ rows.T, np.outer(gates, gates))
        slope += np.kron(rows @ _centred(errors / problem.share(constants), weights), gates)
    solved = np.linalg.solve(curvature, slope).reshape(len(index), len(REGIMES))
    return {
        pair: tuple(round(float(weight), 4) + 0.0 for weight in weights)
        for pair, weights in zip(index, solved, strict=True)
        if np.abs(weights).max() >= _SMALLEST_EFFECT
    }


def _varied(seen: set[str]) -> set[str]:
    """A field that has one value in all the sweeps tells no configs apart."""
    values = Counter(setting.partition("=")[0] for setting in seen)
    return {setting for setting in seen if values[setting.partition("=")[0]] > 1}


def _pair_marks(present: Mapping[str, Floats]) -> dict[str, Floats]:
    """Where each pair of settings occurs. A setting paired with itself stands for it alone."""
    pairs = combinations_with_replacement(present.items(), 2)
    marks = {f"{first} {second}": a * b for (first, a), (second, b) in pairs}
    return {pair: mark for pair, mark in marks.items() if mark.any()}
