"""A run's record: its trials and verdicts, on their way to the store and to the report."""

import time

from moetune.db.store import Store
from moetune.spec import Config, Entry, Origin, Run, Status, Trial
from moetune.tuner.finals import decide, drift
from moetune.tuner.jobs import Fault, Rounds
from moetune.tuner.lab import Costs
from moetune.tuner.report import TokenResult
from moetune.tuner.track import Track

_DRIFT_WARNING = 0.1


def holds(store: Store, entry: Entry) -> bool:
    """Whether this entry's config is its key's best, and of the same origin."""
    best = store.best(entry.key)
    return best is not None and (best.config, best.origin) == (entry.config, entry.origin)


class Ledger:
    def __init__(self, run: Run, store: Store, costs: Costs) -> None:
        self._run, self._store, self._costs = run, store, costs
        self._uncommitted: list[Trial] = []
        self.trial_count = 0
        self.failures: list[Trial] = []
        self.results: list[TokenResult] = []
        self.warnings: list[str] = []

    def _add(
        self,
        track: Track,
        config: Config,
        status: Status,
        latency_us: float | None = None,
        noise_us: float | None = None,
        final: bool = False,
        detail: str = "",
    ) -> None:
        values = track.tokens, config, status, latency_us, noise_us, final, detail
        self._uncommitted.append(Trial(self._run.id, self.trial_count, *values))
        self.trial_count += 1

    def commit(self) -> None:
        """Write what has ended. The driver calls this as soon as the next job is under way."""
        if self._uncommitted:
            start = time.monotonic()
            self._store.add_trials(self._uncommitted)
            self._uncommitted = []
            self._costs.committing_s += time.monotonic() - start

    def record(self, track: Track, config: Config, latency_us: float) -> None:
        self._add(track, config, Status.OK, latency_us)
        track.note(config, Status.OK, latency_us)

    def record_fault(self, track: Track, config: Config, fault: Fault, final: bool = False) -> None:
        self._add(track, config, fault.status, final=final, detail=fault.detail)
        self.failures.append(self._uncommitted[-1])
        track.last_fault = str(fault)
        if final:
            track.disqualify(config, fault.status)
        else:
            track.note(config, fault.status, None)
        if config in (track.incumbent, track.default):
            role = "default" if config == track.default else "stored"
            self.warnings.append(f"T={track.tokens}: the {role} config failed ({track.last_fault})")

    def conclude(self, track: Track, rounds: Rounds) -> None:
        """Record a token count's finals, and store its winner."""
        incumbent = track.incumbent if track.incumbent in rounds.samples_us else track.default
        winner, verdict, latencies_us, noise_us = decide(rounds.samples_us, incumbent)
        for config, latency_us in latencies_us.items():
            self._add(track, config, Status.OK, latency_us, noise_us, final=True)
        self.commit()
        self.warnings += rounds.warnings
        if (change := drift(rounds.samples_us)) > _DRIFT_WARNING:
            self.warnings.append(
                f"T={track.tokens}: the GPU's speed moved by {change:.0%} during the finals; "
                "it is throttling or shared"
            )
        entry = Entry(
            self._run.key(track.tokens),
            winner,
            self._run.origin,
            latency_us=latencies_us[winner],
            incumbent=incumbent,
            incumbent_us=latencies_us.get(incumbent) if incumbent else None,
            default_us=latencies_us.get(track.default) if track.default else None,
            floor_us=rounds.floor_us,
            noise_us=noise_us,
            toolchain=self._run.toolchain,
            created_at=time.time(),
            run_id=self._run.id,
        )
        stored = self._save(track, entry)
        self.results.append(TokenResult(entry, verdict, track.statuses, track.resumed, stored))

    def _save(self, track: Track, entry: Entry) -> bool:
        best = self._store.best(entry.key)
        replayed = entry.origin == Origin.REPLAYED
        protected = replayed and best and best.origin == Origin.MEASURED
        # A GPU skips only an incumbent that it cannot run, but a sweep may simply lack it.
        unrecorded = replayed and best and best.config not in track.latencies_us
        # Only what the winner was timed against may be replaced outright. If another run has
        # stored something since, the promotion rule decides.
        self._store.offer([entry], force=best == track.stored and not (protected or unrecorded))
        if holds(self._store, entry):
            return True
        kept = "a measured one" if protected else "a better one from another run"
        self.warnings.append(f"T={track.tokens}: the result is not stored, as there is {kept}")
        return False
