"""`--sampler model`: starts from the cost model's ranking, and revises it after each trial."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, filterfalse, islice

import numpy as np
from optuna.study import Study
from optuna.trial import FrozenTrial

from moetune.spec import Config
from moetune.tuner.search.columns import Floats
from moetune.tuner.search.part import Part
from moetune.tuner.search.samplers.base import SpaceSampler
from moetune.tuner.search.sharing import FindingsRow, SharedFindings
from moetune.tuner.search.space import Point, Space, with_choice
from moetune.tuner.search.stored_winners import winner_hints
from moetune.tuner.search.surrogate import Surrogate

_SEED_JITTER = 0.01  # in log score: the seed decides only between near ties
_SUSPECT_PENALTY = 20.0


class ModelSampler(SpaceSampler):
    """Ranks one-part changes to the best point by expected improvement for their cost.

    In its vectors all parts' choices lie end to end, and a "place" is an index into them.
    """

    def __init__(
        self,
        space: Space,
        parts: Sequence[Part],
        winners: Sequence[tuple[Config, float]],
        seed: int,
    ) -> None:
        super().__init__(space)
        self._parts, self._winners, self._seed = parts, winners, seed
        self._surrogate = Surrogate(parts)
        self._findings: FindingsRow | None = None
        self._ranked: list[Point] = []  # one ranking serves a batch of asks, until the next tell
        self._lay_out()

    def shortfall(self, n: int) -> int:
        self._ranked = list(islice(self._ranking(), n))
        return sum(point not in self._open for point in self._ranked)

    def shortlist(self, n: int) -> list[Point]:
        return [point for point in self._ranked[:n] if point in self._open]

    def _choose(self, study: Study, trial: FrozenTrial) -> Point | None:
        return next(filterfalse(self.is_taken, chain(self._ranked, self._ranking())), None)

    def locate(self, config: Config) -> Point:
        """A choice from outside the space is learnt from too."""
        point = super().locate(config)
        pairs = zip(self._parts, self.space.choices, strict=True)
        if grown := [
            (part, choices) for part, choices in pairs if len(choices) > len(part.choices)
        ]:
            for part, choices in grown:
                part.describe(choices)
            self._surrogate.rebuild()
            self._lay_out()
        return point

    def join(self, shared: SharedFindings, row: int) -> None:
        choices = (choice for part in self._parts for choice in part.choices)
        self._findings = FindingsRow(shared, row, shared.columns(choices))
        self._findings.post(self._surrogate.errors[:-1], self._ran)

    def _learn(self, point: Point, latency_us: float) -> None:
        self._ranked = []
        self._surrogate.observe(point, latency_us)
        self._mark(point, latency_us)
        if self._findings:
            self._findings.post(self._surrogate.errors[:-1], self._ran)

    def leaders(self) -> Iterator[Point]:
        """The point of each part's best, then its likeliest rivals among choices that have run."""
        log_us = self._log_times()
        yield (best := self._best(log_us))
        scores = np.where(self._ran, self._scores(log_us, best), -np.inf)
        scores[self._places(best)] = -np.inf
        for place in np.argsort(-scores)[: np.isfinite(scores).sum()]:
            yield self._change(best, int(place))[0]

    def challengers(self, margin: float, chance: float) -> Iterator[Point]:
        log_us = self._log_times()
        gains, scales = self._gains(log_us, best := self._best(log_us))
        likely = (gains - margin >= scales * math.log(chance / (1 - chance))) & ~self._suspect
        scores = np.where(likely, self._scores(log_us, best), -np.inf)
        return self._changes(best, scores, set(self._latencies_us))

    def _ranking(self) -> Iterator[Point]:
        """Untold points, best first. Each lowers the rank of those that resemble it."""
        log_us, tried = self._log_times(), set(self._latencies_us)
        best = self._best(log_us)
        yield from self._changes(best, self._scores(log_us, best), tried)
        # The model may be wrong about the best point, so the search does not end with it.
        if fastest := self._fastest():
            yield from self._changes(fastest, self._scores(log_us, fastest), tried)

    def _changes(self, best: Point, scores: Floats, tried: set[Point]) -> Iterator[Point]:
        spans = self._surrogate.spans
        # Scores are gains over the best point, which therefore has none, even if it never ran.
        places = self._places(best)
        if not (self._ran[places].all() or self._barred[places].any()):
            scores[places[0]] = np.inf
        while scores[place := int(scores.argmax())] > -np.inf:
            scores[place] = -np.inf
            point, part = self._change(best, place)
            if point not in tried:
                tried.add(point)
                yield point
                likeness = self._parts[part].likeness(point[part])
                scores[spans[part]] += np.log1p(-0.9 * likeness**2)

    def _change(self, point: Point, place: int) -> tuple[Point, int]:
        """The point with the choice at `place` put in, and the part that this changes."""
        part, span = next((p, s) for p, s in enumerate(self._surrogate.spans) if place < s.stop)
        return with_choice(point, part, place - int(span.start)), part

    def _lay_out(self) -> None:
        """Build the vectors that have one place for each choice."""
        sizes = [len(part.choices) for part in self._parts]
        self._prior = np.concatenate([part.log_us for part in self._parts])
        self._hints = np.concatenate([winner_hints(part, self._winners) for part in self._parts])
        self._ran = np.zeros(sum(sizes), dtype=bool)
        self._suspect = np.zeros(sum(sizes), dtype=bool)
        self._barred = np.concatenate(
            [
                np.arange(size) >= offered
                for size, offered in zip(sizes, self.space.offered, strict=True)
            ]
        )
        self._jitter = np.random.default_rng(self._seed % 2**64).normal(0, _SEED_JITTER, sum(sizes))
        for point, latency_us in self._latencies_us.items():
            self._mark(point, latency_us)
        if self._findings:
            self.join(self._findings.shared, self._findings.row)

    def _places(self, point: Point) -> list[int]:
        return [span.start + i for span, i in zip(self._surrogate.spans, point, strict=True)]

    def _mark(self, point: Point, latency_us: float) -> None:
        """A failure is blamed on the choices that have never run."""
        places = self._places(point)
        if math.isfinite(latency_us):
            self._ran[places], self._suspect[places] = True, False
            return
        blamed = [place for place in places if not self._ran[place]]
        self._suspect[blamed] = True
        self._barred[blamed] |= len(blamed) == 1

    def _log_times(self) -> Floats:
        hints = self._hints + self._findings.hints() if self._findings else self._hints
        errors = self._surrogate.errors_given(np.append(hints, 0))
        log_us: Floats = self._prior + (errors + self._surrogate.penalties(errors))[:-1]
        return log_us

    def _best(self, log_us: Floats) -> Point:
        """Each part's fastest choice among those that have run, or else have not failed."""
        order = log_us + 100.0 * (~self._ran * (1 + self._suspect + self._barred))
        return tuple(int(order[span].argmin()) for span in self._surrogate.spans)

    def _gains(self, log_us: Floats, best: Point) -> tuple[Floats, Floats]:
        """What each choice would save of the layer's time: a logistic's mean and its scale."""
        spans = self._surrogate.spans
        best_us = np.exp([log_us[span][i] for span, i in zip(spans, best, strict=True)])
        gains, scales = [], []
        for part, (span, i) in enumerate(zip(spans, best, strict=True)):
            share = best_us[part] / best_us.sum()
            spread = share * self._surrogate.spread(part, i)
            # One trial reveals only as much of the spread as stands out from the noise.
            scale = math.sqrt(3) / math.pi * spread**2 / np.hypot(spread, self._surrogate.noise)
            scales.append(scale)
            gains.append(share * (log_us[span][i] - log_us[span]))
        return np.concatenate(gains), np.concatenate(scales)

    def _scores(self, log_us: Floats, best: Point) -> Floats:
        """The logarithm of expected gain over cost, for a logistic error, whose tails are wide."""
        gains, scales = self._gains(log_us, best)
        lead = gains / scales
        gain = np.log(np.logaddexp(0, np.maximum(lead, -30)))
        scores = np.log(scales) + gain - np.log1p(np.maximum(-30 - lead, 0))
        total: Floats = scores + self._jitter - _SUSPECT_PENALTY * self._suspect
        if self._findings:
            total -= self._findings.log_costs()
        total[self._barred] = -np.inf
        return total
