"""One token count of a run: what was tried, and what to try next."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from moetune.spec import Config, Entry, Status
from moetune.tuner.ending import Ending
from moetune.tuner.search import Search
from moetune.tuner.stopping import StopRule

_FINALISTS = 5
_RESCUES = 8  # further configs for a token count whose every contender has failed
_RENEW_AFTER = 1 / 6  # the share of the proposals that is tried before they are ranked again


@dataclass(eq=False)
class TokenState:
    tokens: int
    stored: Entry | None  # the best config when the run began
    incumbent: Config | None
    default: Config | None
    required: list[Config]  # tried whatever the search says, and contenders in the finals
    cap: float = math.inf  # on distinct configs
    deferred: Config | None = None  # a required config that waits until the search is over
    search: Search | None = None  # None in a run that only re-times
    stop_rule: StopRule | None = None  # None if the search goes on to the run's limits
    search_closed: bool = False  # it proposes no more, but the finalists are still its trials

    # The anchor is the first config that ran. Each later one is timed in turns with it, and its
    # ratio is multiplied by the anchor's first time, so that the GPU's drift cancels.
    latencies_us: dict[Config, float | None] = field(default_factory=dict)
    statuses: Counter[Status] = field(default_factory=Counter)
    resumed: int = 0
    anchor: Config | None = None
    best_us: float = math.inf
    proposals: list[Config] = field(default_factory=list)
    window: int = 0  # how many proposals were last asked for
    renewed_at: int = 0  # the run's trial count then
    outdated: bool = True  # the proposals are due to be ranked again
    ending: Ending | None = None
    unblamed: list[Config | None] = field(default_factory=list)  # what ran in successive faults
    last_fault: str = ""
    finalists: int = _FINALISTS  # how many of the fastest are contenders
    rescues: int = 0

    def note(self, config: Config, status: Status, latency_us: float | None) -> None:
        """Take in a config's first trial."""
        self.latencies_us[config] = latency_us
        self.statuses[status] += 1
        if latency_us is not None:
            self.unblamed.clear()
            self.anchor = self.anchor or config
            self.outdated |= latency_us < self.best_us
            self.best_us = min(self.best_us, latency_us)
        self.dismiss(config, latency_us)
        if self.stop_rule and latency_us is not None:
            self.stop_rule.note(latency_us)
            self.outdated |= self.stop_rule.is_quiet

    def dismiss(self, config: Config, latency_us: float | None = None) -> None:
        """Have the search propose this config no more."""
        if self.search:
            self.search.tell(config, latency_us)
        if config in self.proposals:
            self.proposals.remove(config)
        self.outdated |= self.window - len(self.proposals) >= _RENEW_AFTER * self.window

    @property
    def owed(self) -> int:
        """How many required configs have had no trial."""
        return sum(config not in self.latencies_us for config in self.required)

    @property
    def room(self) -> float:
        """How many more configs the search may choose."""
        return self.cap - len(self.latencies_us) - self.owed

    @property
    def hopeless(self) -> bool:
        """Whether every trial that the cap allows has failed."""
        return len(self.latencies_us) >= self.cap and not any(self.latencies_us.values())

    def renew(self, window: int, trial_count: int) -> None:
        self.window, self.renewed_at = int(min(window, self.room)), trial_count
        if self.search and not self.search_closed:
            self.proposals = (self.stop_rule or self.search).propose(self.window)
        self.outdated = False

    @property
    def settled(self) -> bool:
        """Whether the stop rule has left it nothing to try."""
        quiet = self.stop_rule is not None and self.stop_rule.is_quiet
        return self.ending == Ending.SETTLED or (quiet and not (self.proposals or self.outdated))

    def note_ending(self) -> None:
        """Call this as the search ends, before later trials outdate the proposals."""
        if self.search is None or self.search_closed:
            return
        if self.room <= 0:
            self.ending = Ending.TRIALS
        elif self.settled:
            self.ending = Ending.SETTLED
        elif self.proposals or self.outdated:
            self.ending = Ending.BUDGET
        else:
            self.ending = Ending.EXHAUSTED

    @property
    def leader(self) -> Config | None:
        return next((c for c, us in self.latencies_us.items() if us == self.best_us), None)

    def close_search(self, borrowed: Sequence[Config]) -> None:
        """Make the finalists required, and any borrowed config that has not been tried."""
        self.proposals, self.deferred = [], None
        untried = [config for config in borrowed if config not in self.latencies_us]
        for config in [*self.search.finalists(_FINALISTS), *untried] if self.search else ():
            if config not in self.required and (config in self.latencies_us or self.room > 0):
                self.required.append(config)
        self.search_closed = True

    def drop_untried_challengers(self) -> None:
        """Out of time, only the incumbent and the default are still owed a trial."""
        kept = {self.incumbent, self.default, *self.latencies_us}
        self.required = [config for config in self.required if config in kept]

    def replace_failed_contenders(self) -> None:
        """If none is left for the finals, require the fastest other config, or else a new one."""
        if self.owed or self.contenders or self.rescues >= _RESCUES:
            return
        ran = {config: us for config, us in self.latencies_us.items() if us is not None}
        spares = sorted(ran, key=ran.__getitem__)
        if not spares and self.search and self.room > 0:
            spares = self.search.propose(1)
        self.required += spares[:1]
        self.rescues += 1

    @property
    def contenders(self) -> list[Config]:
        """The incumbent, the default, and the fastest of the other required configs."""
        ran = {c: us for c in self.required if (us := self.latencies_us.get(c)) is not None}
        chosen = {self.incumbent, self.default, *sorted(ran, key=ran.__getitem__)[: self.finalists]}
        return [config for config in ran if config in chosen]

    def disqualify(self, config: Config, status: Status) -> None:
        """A config that passed its trial has failed in the finals."""
        self.latencies_us[config] = None
        self.statuses -= Counter([Status.OK])
        self.statuses[status] += 1
