"""The verdict of a token count's finals: who won, and whether by more than the noise."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from statistics import fmean, median
from typing import NamedTuple

from moetune.spec import Config
from moetune.table.promotion import wins

# Another process lays out memory differently, which moves times by more than one run's scatter.
MIN_NOISE = 0.01
_STANDARD_ERRORS = 2
_FINE_ENOUGH = MIN_NOISE / 4  # further rounds would take little off the noise
_ROUNDS_TO_JUDGE = 15  # fewer say too little of their own scatter
_DEVIATIONS_PER_MAD = 1.4826
_MEDIAN_ERROR = 1.2533  # a median's standard error over a mean's


class Verdict(StrEnum):
    FASTER = "faster"  # than the incumbent, by more than the noise
    TIE = "tie"  # nothing was, so the incumbent stays
    NEW = "new"  # there was no incumbent that could run


class Decision(NamedTuple):
    winner: Config
    verdict: Verdict
    latencies_us: Mapping[Config, float]
    noise_us: float


def decide(samples_us: Mapping[Config, Sequence[float]], incumbent: Config | None) -> Decision:
    """Judge rounds of samples. A single round is a recording, and is taken as exact."""
    latencies_us = _levelled(samples_us)
    ranked = sorted(samples_us, key=latencies_us.__getitem__)
    held = incumbent if incumbent is not None and incumbent in samples_us else ranked[0]
    rivals = [config for config in ranked if config != held] or [held]
    noise_us = _noise_us(samples_us[rivals[0]], samples_us[held])
    if held != incumbent:
        return Decision(held, Verdict.NEW, latencies_us, noise_us)
    is_ahead = wins(latencies_us[rivals[0]], latencies_us[held], noise_us)
    if is_ahead and _wins_most_rounds(samples_us[rivals[0]], samples_us[held]):
        return Decision(rivals[0], Verdict.FASTER, latencies_us, noise_us)
    return Decision(held, Verdict.TIE, latencies_us, noise_us)


def is_clear(samples_us: Mapping[Config, Sequence[float]]) -> bool:
    """Whether each config's gap to the fastest is known closely, or is well beyond the noise."""
    if len(next(iter(samples_us.values()))) < _ROUNDS_TO_JUDGE:
        return False
    latencies_us = _levelled(samples_us)
    fastest = min(latencies_us, key=latencies_us.__getitem__)
    best_us = latencies_us[fastest]
    for config, times_us in samples_us.items():
        doubt = _doubt_us(times_us, samples_us[fastest]) / best_us
        gap = latencies_us[config] / best_us - 1
        if doubt > _FINE_ENOUGH and gap - doubt <= MIN_NOISE + doubt:
            return False
    return True


def _wins_most_rounds(rival_us: Sequence[float], held_us: Sequence[float]) -> bool:
    """Whether the rival is clearly ahead in more rounds than a coin would give it.

    On a shared GPU, some samples include another process's turn. Such samples skew their round's
    pace, and so the latencies, while the usual difference between two configs stays small.
    """
    rounds = len(held_us)
    if rounds == 1:
        return True
    pairs = zip(rival_us, held_us, strict=True)
    won = sum(rival < held * (1 - MIN_NOISE) for rival, held in pairs)
    coin_error = math.sqrt(rounds) / 2
    return won >= min(rounds, rounds / 2 + _STANDARD_ERRORS * coin_error)


def _paces_us(samples_us: Mapping[Config, Sequence[float]]) -> list[float]:
    return [fmean(round_us) for round_us in zip(*samples_us.values(), strict=True)]


def drift(samples_us: Mapping[Config, Sequence[float]]) -> float:
    """How much slower the slowest tenth of the rounds was than the fastest, as a fraction."""
    paces_us = sorted(_paces_us(samples_us))
    tenth = len(paces_us) // 10
    return paces_us[-1 - tenth] / paces_us[tenth] - 1


def _levelled(samples_us: Mapping[Config, Sequence[float]]) -> dict[Config, float]:
    """Each config's median, once every round is scaled to the usual pace."""
    paces_us = _paces_us(samples_us)
    usual_us = median(paces_us)
    return {
        config: median(t * (usual_us / pace) for t, pace in zip(times, paces_us, strict=True))
        for config, times in samples_us.items()
    }


def _noise_us(rival_us: Sequence[float], held_us: Sequence[float]) -> float:
    if len(held_us) == 1:
        return 0.0
    return MIN_NOISE * median(held_us) + _doubt_us(rival_us, held_us)


def _doubt_us(rival_us: Sequence[float], held_us: Sequence[float]) -> float:
    """How far the median of the paired differences may be off."""
    differences = [a - b for a, b in zip(rival_us, held_us, strict=True)]
    middle = median(differences)
    deviation = _DEVIATIONS_PER_MAD * median(abs(d - middle) for d in differences)
    error_us = _MEDIAN_ERROR * deviation / math.sqrt(len(differences))
    return _STANDARD_ERRORS * error_us
