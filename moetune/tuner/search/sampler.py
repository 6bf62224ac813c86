"""An Optuna sampler that starts from the priors, and never repeats a trial.

A trial has one parameter for each part of a config: the index of its choice.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from moetune.errors import MoetuneError
from moetune.spec import Config
from moetune.tuner.search.neighbours import Board, Seat, winner_hints
from moetune.tuner.search.part import Part
from moetune.tuner.search.surrogate import Bundle, Surrogate
from moetune.tuner.search.tiles import Floats

_SEED_JITTER = 0.01  # in log score: the seed decides only between near ties
_SUSPECT_PENALTY = 20.0


class PriorSampler(BaseSampler):
    """Ranks one-part changes to the best bundle by expected improvement for their cost."""

    def __init__(
        self, parts: Mapping[str, Part], winners: Sequence[tuple[Config, float]], seed: int
    ) -> None:
        self._names, self._parts = list(parts), list(parts.values())
        self._offered = [len(part.choices) for part in self._parts]
        self._winners, self._seed = winners, seed
        self._surrogate = Surrogate(self._parts)
        self._latencies_us: dict[Bundle, float] = {}
        self._seen = 0
        self._seat: Seat | None = None
        self._lay_out()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self.follow(study)
        for bundle in self.ranking():
            return dict(zip(self._names, bundle, strict=True))
        raise MoetuneError("every config has been tried")

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise MoetuneError(f"{param_name} is not a part of the config")

    def place(self, config: Config) -> Bundle:
        """A config's choices. One from outside the space is learnt from, but never offered."""
        choices = [part.choice_in(config) for part in self._parts]
        new = [(p, c) for p, c in zip(self._parts, choices, strict=True) if c not in p.index]
        for part, choice in new:
            part.add(choice)
        if new:
            self._surrogate.rebuild()
            self._lay_out()
        return tuple(part.index[c] for part, c in zip(self._parts, choices, strict=True))

    def join(self, board: Board, row: int) -> None:
        choices = (choice for part in self._parts for choice in part.choices)
        self._seat = Seat(board, row, board.columns(choices))
        self._seat.post(self._surrogate.errors[:-1], self._ran)

    def follow(self, study: Study) -> None:
        """Learn from the trials that have ended since the last call."""
        for trial in study.get_trials(deepcopy=False)[self._seen :]:
            if not trial.state.is_finished():
                break
            self._seen += 1
            bundle = tuple(trial.params[name] for name in self._names)
            latency_us = trial.values[0] if trial.state == TrialState.COMPLETE else math.inf
            self._latencies_us[bundle] = latency_us
            self._surrogate.observe(bundle, latency_us)
            self._mark(bundle, latency_us)
        if self._seat:
            self._seat.post(self._surrogate.errors[:-1], self._ran)

    def leaders(self) -> Iterator[Bundle]:
        """The bundle of each part's best, then its likeliest rivals among choices that have run."""
        log_us = self._log_times()
        yield (best := self._best(log_us))
        scores = np.where(self._ran, self._scores(log_us, best), -np.inf)
        scores[self._places(best)] = -np.inf
        for place in np.argsort(-scores)[: np.isfinite(scores).sum()]:
            yield self._change(best, int(place))[0]

    def ranking(self) -> Iterator[Bundle]:
        """Untried bundles, best first. Each lowers the rank of those that resemble it."""
        log_us, tried = self._log_times(), set(self._latencies_us)
        yield from self._changes(self._best(log_us), log_us, tried)
        # The model may be wrong about the best bundle, so the search does not end with it.
        fastest = min(self._latencies_us, key=self._latencies_us.__getitem__, default=None)
        if fastest and math.isfinite(self._latencies_us[fastest]):
            yield from self._changes(fastest, log_us, tried)

    def _changes(self, best: Bundle, log_us: Floats, tried: set[Bundle]) -> Iterator[Bundle]:
        scores, spans = self._scores(log_us, best), self._surrogate.spans
        # Scores are gains over the best bundle, which therefore has none, even if it never ran.
        places = self._places(best)
        if not (self._ran[places].all() or self._barred[places].any()):
            scores[places[0]] = np.inf
        while scores[place := int(scores.argmax())] > -np.inf:
            scores[place] = -np.inf
            bundle, part = self._change(best, place)
            if bundle not in tried:
                tried.add(bundle)
                yield bundle
                likeness = self._parts[part].likeness(bundle[part])
                scores[spans[part]] += np.log1p(-0.9 * likeness**2)

    def _change(self, bundle: Bundle, place: int) -> tuple[Bundle, int]:
        """The bundle with the choice at `place` put in, and the part that this changes."""
        part, span = next((p, s) for p, s in enumerate(self._surrogate.spans) if place < s.stop)
        return (*bundle[:part], place - int(span.start), *bundle[part + 1 :]), part

    def _lay_out(self) -> None:
        """Build the vectors that have one place for each choice."""
        sizes = [len(part.choices) for part in self._parts]
        self.distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, size - 1)
            for name, size in zip(self._names, sizes, strict=True)
        }
        self._prior = np.concatenate([part.log_us for part in self._parts])
        self._hints = np.concatenate([winner_hints(part, self._winners) for part in self._parts])
        self._ran = np.zeros(sum(sizes), dtype=bool)
        self._suspect = np.zeros(sum(sizes), dtype=bool)
        self._barred = np.concatenate(
            [np.arange(size) >= offered for size, offered in zip(sizes, self._offered, strict=True)]
        )
        self._jitter = np.random.default_rng(self._seed % 2**64).normal(0, _SEED_JITTER, sum(sizes))
        for bundle, latency_us in self._latencies_us.items():
            self._mark(bundle, latency_us)
        if self._seat:
            self.join(self._seat.board, self._seat.row)

    def _places(self, bundle: Bundle) -> list[int]:
        return [span.start + i for span, i in zip(self._surrogate.spans, bundle, strict=True)]

    def _mark(self, bundle: Bundle, latency_us: float) -> None:
        """A failure is blamed on the choices that have never run."""
        places = self._places(bundle)
        if math.isfinite(latency_us):
            self._ran[places], self._suspect[places] = True, False
            return
        blamed = [place for place in places if not self._ran[place]]
        self._suspect[blamed] = True
        self._barred[blamed] |= len(blamed) == 1

    def _log_times(self) -> Floats:
        hints = self._hints + self._seat.hints() if self._seat else self._hints
        errors = self._surrogate.errors_given(np.append(hints, 0))
        log_us: Floats = self._prior + (errors + self._surrogate.penalties(errors))[:-1]
        return log_us

    def _best(self, log_us: Floats) -> Bundle:
        """Each part's fastest choice among those that have run, or else have not failed."""
        order = log_us + 100.0 * (~self._ran * (1 + self._suspect + self._barred))
        return tuple(int(order[span].argmin()) for span in self._surrogate.spans)

    def _scores(self, log_us: Floats, best: Bundle) -> Floats:
        """The logarithm of expected gain over cost, for a logistic error, whose tails are wide."""
        spans = self._surrogate.spans
        best_us = np.exp([log_us[span][i] for span, i in zip(spans, best, strict=True)])
        scores = []
        for part, (span, i) in enumerate(zip(spans, best, strict=True)):
            share = best_us[part] / best_us.sum()
            spread = share * self._surrogate.spread(part, i)
            # One trial reveals only as much of the spread as stands out from the noise.
            scale = math.sqrt(3) / math.pi * spread**2 / np.hypot(spread, self._surrogate.noise)
            lead = share * (log_us[span][i] - log_us[span]) / scale
            gain = np.log(np.logaddexp(0, np.maximum(lead, -30)))
            scores.append(np.log(scale) + gain - np.log1p(np.maximum(-30 - lead, 0)))
        total: Floats = np.concatenate(scores) + self._jitter - _SUSPECT_PENALTY * self._suspect
        if self._seat:
            total -= self._seat.log_costs()
        total[self._barred] = -np.inf
        return total
