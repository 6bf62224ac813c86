"""When a token count's search has found all that it is likely to."""

import math

from moetune.spec import Config
from moetune.tuner.finals import MIN_NOISE
from moetune.tuner.search import Search

# Both were chosen on the recorded sweeps; benchmarks/search_quality.py shows what they cost.
_LIKELY = 0.02  # a candidate's chance of winning that is worth a trial
# A model that is wrong about a layer is also too sure of itself. Gains that keep coming show that.
_QUIET_TRIALS = 20


class StopRule:
    """A search is settled when neither its model nor its latest trials promise a real gain.

    A gain is real if the finals would not call it a tie. Other token counts' findings change the
    model, so a search may cease to be settled.
    """

    def __init__(self, search: Search) -> None:
        self._search = search
        self._mark_us = math.inf  # the latency after the last real gain
        self._quiet_trials = 0

    def note(self, latency_us: float) -> None:
        """Take in a trial that passed. Failures say nothing of how fast the rest are."""
        if latency_us < self._mark_us * (1 - MIN_NOISE):
            self._mark_us, self._quiet_trials = latency_us, 0
        else:
            self._quiet_trials += 1

    @property
    def is_quiet(self) -> bool:
        return self._quiet_trials >= _QUIET_TRIALS

    def propose(self, n: int) -> list[Config]:
        """Once the trials are quiet, only likely winners. With none, the search is settled."""
        if self.is_quiet:
            return self._search.challengers(n, MIN_NOISE, _LIKELY)
        return self._search.propose(n)
