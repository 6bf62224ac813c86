"""When a result replaces the best config of its key."""

import time
from dataclasses import replace

from moetune.spec import Entry
from moetune.spec.versions import release
from moetune.table.toolchains import trust
from moetune.table.verdicts import brief_entry

_CLOCK_SKEW_S = 60
_EARLIEST_DATE = 1e9  # a clock that was never set counts from 1970 or 2000


def is_in_future(entry: Entry) -> bool:
    return entry.created_at > time.time() + _CLOCK_SKEW_S


def _is_later(challenger: Entry, incumbent: Entry) -> bool:
    """By their dates if both can be true, else by their arrival, where the challenger is last."""
    if any(row.created_at < _EARLIEST_DATE or is_in_future(row) for row in (challenger, incumbent)):
        return True
    # A slow clock cannot be told by its dates, but its result may name the one that it followed.
    follows = challenger.incumbent == incumbent.config != challenger.config != incumbent.incumbent
    return follows or challenger.created_at >= incumbent.created_at


def wins(challenger_us: float, incumbent_us: float, noise_us: float | None) -> bool:
    """Whether the challenger is faster by more than the noise. A tie keeps the incumbent."""
    return incumbent_us - challenger_us > (noise_us or 0.0)


def supersedes(challenger: Entry, incumbent: Entry) -> bool:
    """The promotion rule for a result from elsewhere: a push, a merge or an import.

    The store holds a result only against the best row of its own Triton release.
    """
    if trust(challenger) != trust(incumbent):
        return trust(challenger) > trust(incumbent)
    challenger, incumbent = brief_entry(challenger), brief_entry(incumbent)
    later = _is_later(challenger, incumbent)
    if challenger.latency_us is None:
        return incumbent.latency_us is None and later
    if incumbent.latency_us is None:
        return True

    # Times under different compilers or kernels do not compare, so the newer software wins.
    new, old = challenger.toolchain, incumbent.toolchain
    if new.triton and old.triton and release(new.triton) != release(old.triton):
        return release(new.triton) > release(old.triton)
    if challenger.config == incumbent.config and new.differences(old):
        return later
    if replace(new, triton=None, driver=None).differences(old):
        return later

    # Two configs timed in turns on one card say more than two figures from different days.
    if challenger.incumbent == incumbent.config != challenger.config and challenger.incumbent_us:
        return wins(challenger.latency_us, challenger.incumbent_us, challenger.noise_us)
    if (
        incumbent.incumbent == challenger.config
        and incumbent.incumbent_us
        and not later
        and wins(incumbent.latency_us, incumbent.incumbent_us, incumbent.noise_us)
    ):
        return False
    noise_us = max(challenger.noise_us or 0.0, incumbent.noise_us or 0.0)
    return wins(challenger.latency_us, incumbent.latency_us, noise_us)
