"""When a result replaces the best config of its key."""

from dataclasses import replace

from moetune.spec import Entry, Origin
from moetune.spec.versions import release
from moetune.table.verdicts import brief_entry

# A row of any other origin is never used, so it must not displace one that is.
_TRUST = {Origin.IMPORTED: 1, Origin.REPLAYED: 2, Origin.MEASURED: 3}


def wins(challenger_us: float, incumbent_us: float, noise_us: float | None) -> bool:
    """Whether the challenger is faster by more than the noise. A tie keeps the incumbent."""
    return incumbent_us - challenger_us > (noise_us or 0.0)


def supersedes(challenger: Entry, incumbent: Entry) -> bool:
    """The promotion rule for a result from elsewhere: a push, a merge or an import."""
    new_trust, old_trust = _TRUST.get(challenger.origin, 0), _TRUST.get(incumbent.origin, 0)
    if new_trust != old_trust:
        return new_trust > old_trust
    challenger, incumbent = brief_entry(challenger), brief_entry(incumbent)
    later = challenger.created_at >= incumbent.created_at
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
