"""The search at one token count: an Optuna study, in terms of whole configs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import optuna

from moetune.spec import Config, Device, Key, Shape
from moetune.targets import Target
from moetune.tuner.request import choose_sampler
from moetune.tuner.search.part import Part
from moetune.tuner.search.priors import Prior, shipped_prior
from moetune.tuner.search.samplers.base import SpaceSampler
from moetune.tuner.search.samplers.grid import GridSampler
from moetune.tuner.search.samplers.model import ModelSampler
from moetune.tuner.search.samplers.tpe import TpeSampler
from moetune.tuner.search.samplers.uniform import UniformSampler
from moetune.tuner.search.sharing import SharedFindings
from moetune.tuner.search.space import Point, Space
from moetune.tuner.search.stored_winners import Known, nearest_winners


class Search:
    """Every config that is measured is a trial of `study`: it is asked for, and then told.

    `parts` holds each part's choices, and `base` supplies the fields that no part has. `known`
    holds winners on any shape, device and token count; the model tries the most similar early.
    """

    def __init__(
        self,
        target: Target,
        device: Device,
        shape: Shape,
        tokens: int,
        base: Config,
        parts: Mapping[str, Sequence[Config]],
        seed: int = 0,
        known: Iterable[Known] = (),
        prior: Prior | None = None,
        sampler: str | None = None,
    ) -> None:
        self.tokens, self.space = tokens, Space(base, parts)
        self.sampler: SpaceSampler
        match choose_sampler(sampler, target), target.tile_features:
            case "model", features if features:
                model = prior or shipped_prior(features.priors), features, device, shape, tokens
                described = [Part(choices, *model) for choices in self.space.choices]
                key = Key.of(device.name, shape, tokens, target.name)
                winners = nearest_winners(key, target, known)
                self.sampler = ModelSampler(self.space, described, winners, seed)
            case "tpe", _:
                self.sampler = TpeSampler(self.space, seed)
            case "random", _:
                self.sampler = UniformSampler(self.space, seed)
            case _:
                self.sampler = GridSampler(self.space)
        self.study = _quiet_study(self.sampler)
        self._open: dict[Point, tuple[optuna.Trial, Config]] = {}
        self._told: dict[Config, float] = {}

    def propose(self, n: int) -> list[Config]:
        """Up to `n` open trials, in the order in which to measure them. New ones are asked for.

        A trial that the sampler has come to rank lower stays open, and may be proposed again.
        """
        for _ in range(self.sampler.shortfall(n := max(n, 0))):
            self._ask()
        return [self._open[point][1] for point in self.sampler.shortlist(n)]

    def require(self, config: Config) -> Point:
        """Open a trial of a config that the sampler need not have chosen, such as the default."""
        point = self.sampler.locate(config)
        if not self.sampler.is_taken(point):
            self.study.enqueue_trial(self.sampler.params_of(point))
            self._ask()
        return point

    def _ask(self) -> None:
        trial = self.study.ask(self.sampler.distributions())
        point = self.sampler.point_of(trial.params)
        self.sampler.mark_open(point)
        self._open[point] = trial, self.space.config(point)

    def tell(self, config: Config, latency_us: float | None) -> None:
        """End the trial of any legal config: None if it failed. Only its first time counts."""
        # Optuna's samplers ignore a trial whose state is FAIL, and would go on trying its likes.
        value = latency_us if latency_us is not None and latency_us > 0 else math.inf
        self._told.setdefault(config, value)
        if opened := self._open.pop(self.require(config), None):
            self.study.tell(opened[0], value)

    def challengers(self, n: int, margin: float, chance: float) -> list[Config]:
        """Up to `n` untried configs with this chance of beating the best by this fraction.

        They are in the order in which to measure them. Only the model sampler can tell.
        """
        points = islice(self.sampler.challengers(margin, chance), max(n, 0))
        return [self.space.config(point) for point in points]

    def finalists(self, n: int) -> list[Config]:
        """The fastest configs told. With several parts, the combination of their bests leads.

        Its closest rivals follow the fastest trial. Such combinations may never have been measured.
        """
        told = self._told
        ran = sorted((config for config in told if told[config] < math.inf), key=told.__getitem__)
        if ran and len(self.space.names) > 1:
            leaders = map(self.space.config, islice(self.sampler.leaders(), max(n, 0)))
            sound = [config for config in leaders if told.get(config) != math.inf]
            ran = [*sound[:1], ran[0], *sound[1:], *ran[1:]]
        return list(dict.fromkeys(ran))[: max(n, 0)]


def connect(searches: Sequence[Search], compile_cost: float = 0.0) -> None:
    """Let the model samplers of one shape learn from each other's trials, the nearest most.

    `compile_cost` is the time of a compile over that of a trial. A choice that any of the searches
    has run counts as compiled, and is preferred by that much.
    """
    models = [(s.tokens, s.sampler) for s in searches if isinstance(s.sampler, ModelSampler)]
    if models:
        choices = (choice for _, model in models for own in model.space.choices for choice in own)
        findings = SharedFindings([tokens for tokens, _ in models], choices, compile_cost)
        for row, (_, model) in enumerate(models):
            model.join(findings, row)


def _quiet_study(sampler: SpaceSampler) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)
