"""The search at one token count, in terms of whole configs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import optuna
from optuna.trial import TrialState, create_trial

from moetune.spec import Config, Device, Key, Shape
from moetune.tuner.search.neighbours import Board, Known, nearest_winners
from moetune.tuner.search.part import Part
from moetune.tuner.search.priors import Prior, shipped_prior
from moetune.tuner.search.sampler import PriorSampler
from moetune.tuner.search.surrogate import Bundle


class Search:
    """An in-memory Optuna study that says what to measure next.

    `space` holds each part's choices, and `base` supplies the fields that no part has. `known`
    holds winners on any shape, device and token count; the most similar are tried early.
    """

    def __init__(
        self,
        target: str,
        device: Device,
        shape: Shape,
        tokens: int,
        base: Config,
        space: Mapping[str, Sequence[Config]],
        seed: int = 0,
        known: Iterable[Known] = (),
        prior: Prior | None = None,
    ) -> None:
        self.tokens = tokens
        prior = prior or shipped_prior(target)
        space = {name: choices for name, choices in space.items() if choices} or {"base": [base]}
        self._parts = {name: Part(space[name], prior, device, shape, tokens) for name in space}
        searched = {name for part in self._parts.values() for name in part.choice_in(base)}
        self._fixed = {name: value for name, value in base.items() if name not in searched}
        winners = nearest_winners(Key.of(device.name, shape, tokens, target), known)
        self._sampler = PriorSampler(self._parts, winners, seed)
        self._told: dict[Config, float] = {}
        self.study = _quiet_study(self._sampler)

    def propose(self, n: int) -> list[Config]:
        """Up to `n` untold configs, best first. Nothing is committed until it is told."""
        configs = map(self._config, self._sampler.ranking())
        return list(islice((config for config in configs if config not in self._told), max(n, 0)))

    def tell(self, config: Config, latency_us: float | None) -> None:
        """Record a trial of any whole config: None if it failed. Only its first trial counts."""
        if config in self._told:
            return
        if latency_us is None or not 0 < latency_us < math.inf:
            latency_us = None
        self._told[config] = latency_us or math.inf
        trial = create_trial(
            params=dict(zip(self._parts, self._sampler.place(config), strict=True)),
            distributions=self._sampler.distributions,
            state=TrialState.COMPLETE if latency_us else TrialState.FAIL,
            value=latency_us,
        )
        self.study.add_trial(trial)
        self._sampler.follow(self.study)

    def finalists(self, n: int) -> list[Config]:
        """The fastest configs told. With several parts, the combination of their bests leads.

        Its closest rivals follow the fastest trial. Such combinations may never have been measured.
        """
        told = self._told
        ran = sorted((config for config in told if told[config] < math.inf), key=told.__getitem__)
        if ran and len(self._parts) > 1:
            leaders = map(self._config, islice(self._sampler.leaders(), max(n, 0)))
            sound = [config for config in leaders if told.get(config) != math.inf]
            ran = [*sound[:1], ran[0], *sound[1:], *ran[1:]]
        return list(dict.fromkeys(ran))[: max(n, 0)]

    def _config(self, bundle: Bundle) -> Config:
        values = dict(self._fixed)
        for part, i in zip(self._parts.values(), bundle, strict=True):
            values.update(part.choices[i])
        return Config(values)


def connect(searches: Sequence[Search], compile_cost: float = 0.0) -> None:
    """Let the searches of one shape learn from each other's trials, the nearest most.

    `compile_cost` is the time of a compile over that of a trial. A choice that any of the searches
    has run counts as compiled, and is preferred by that much.
    """
    if searches:
        parts = (part for search in searches for part in search._parts.values())
        choices = (choice for part in parts for choice in part.choices)
        board = Board([search.tokens for search in searches], choices, compile_cost)
        for row, search in enumerate(searches):
            search._sampler.join(board, row)


def _quiet_study(sampler: PriorSampler) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)
