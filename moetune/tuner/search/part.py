"""The choices for one part of a config: what is expected of each, and how alike they are."""

from collections.abc import Sequence

import numpy as np

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Shape
from moetune.targets.tiles import TileFeatures
from moetune.tuner.search.columns import Floats, KernelColumns, combine, kernels_of
from moetune.tuner.search.priors import Prior, regimes

# How far the prior's errors decorrelate when a field doubles, or a switch flips.
_DISTANCES = {
    "block_m": 0.5,
    "block_n": 0.35,
    "block_k": 0.5,
    "stages": 0.6,
    "warps": 0.25,
    "group": 0.03,
    "tma": 0.3,
    "swap": 0.3,
    "specialized": 1.5,
    "overlap": 0.2,
    "compact": 0.2,
    "prefetch": 0.2,
    "held": 0.2,
}
_OTHER_DISTANCE = 0.5
_RESIDENT_DISTANCE = 0.3
# The prior's error in log time: least for a long GEMM that only streams its weights.
_ERROR = (0.02, 0.04, 0.01, 0.08)  # in each regime
_FOREIGN_DOUBT = 2.0  # on a platform that no sweep covers
_ERROR_PER_EXCESS = 0.25
_MAX_EXCESS = 0.5
_ERROR_WITHOUT_MODEL = 0.6
_LIMIT_ERROR = 0.1  # of the time that each of the cost model's three limits stands for
_OWN_SHARE = 0.035  # of the variance: what a choice shares with no other


class Part:
    """Priors for a list of choices, as a mean and a covariance of log time."""

    def __init__(
        self,
        choices: Sequence[Config],
        prior: Prior,
        features: TileFeatures,
        device: Device,
        shape: Shape,
        tokens: int,
    ) -> None:
        self._prior, self._features, self._problem = prior, features, (device, shape, tokens)
        self.describe(choices)

    def find(self, config: Config) -> int | None:
        """The choice that gives this part's kernels the settings that this whole config does."""
        try:
            theirs = kernels_of(self._features, config, *self._problem[:2])
        except IllegalConfigError:  # a stored config may come from any file
            return None
        wanted = {name: theirs.get(name) for name in self._described[0]}
        return next((i for i, own in enumerate(self._described) if own == wanted), None)

    def describe(self, choices: Sequence[Config]) -> None:
        """Work out the priors anew, for these choices."""
        self.choices = list(choices)
        self._described = [kernels_of(self._features, c, *self._problem[:2]) for c in choices]
        # A replayed sweep's one part holds every kernel.
        kernels = [
            KernelColumns([own[name] for own in self._described]) for name in self._described[0]
        ]
        costs = [self._prior.predict(tiles, *self._problem) for tiles in kernels]
        self.time_us: Floats = np.sum([cost.time_us for cost in costs], axis=0)
        self.log_us = np.log(self.time_us)
        excess = np.minimum(self.log_us - self.log_us.min(), _MAX_EXCESS)
        self.error: Floats = _ERROR_PER_EXCESS * excess
        doubt = 1 if self._prior.covers(*self._problem[:2]) else _FOREIGN_DOUBT
        axes: list[Floats] = []
        limits: list[Floats] = []
        for tiles, cost in zip(kernels, costs, strict=True):
            share = cost.time_us / self.time_us
            error = regimes(tiles, *self._problem) @ _ERROR if tiles.gemms else _ERROR_WITHOUT_MODEL
            self.error += share * error * doubt
            limits.extend(_LIMIT_ERROR * share * cost.shares)
            axes.append(_RESIDENT_DISTANCE * np.log2(cost.resident))
            for name, column in tiles.settings.items():
                if column.min() == column.max():
                    continue
                position = np.where(column > 0, np.log2(np.maximum(column, 1)), -1)
                axes.append(_DISTANCES.get(name, _OTHER_DISTANCE) * position)
        self._axes, self._limits = np.array(axes, dtype=np.float32), np.array(limits)
        self.variance: Floats = self.error**2 + (self._limits**2).sum(axis=0)

    def likeness(self, i: int) -> Floats:
        """The correlation of each choice's error with that of choice `i`."""
        distance = np.abs(self._axes - self._axes[:, i, None]).sum(axis=0)
        likeness: Floats = (1 - _OWN_SHARE) * np.exp(-distance).astype(float)
        likeness[i] = 1
        return likeness

    def covariance(self, i: int) -> Floats:
        shared = combine(self._limits[:, i], self._limits)
        return self.error * float(self.error[i]) * self.likeness(i) + shared
