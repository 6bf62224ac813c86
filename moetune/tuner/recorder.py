"""A run's record: its trials and verdicts, on their way to the store and to the report."""

import time
from dataclasses import replace

from moetune.db.store import Store
from moetune.ops import shape_of
from moetune.spec import Config, Entry, Origin, Run, Status, Toolchain, Trial
from moetune.targets import get_target
from moetune.tuner.costs import Costs
from moetune.tuner.finals import decide, drift
from moetune.tuner.jobs import Fault, Rounds
from moetune.tuner.report import TokenResult
from moetune.tuner.token_state import TokenState

_DRIFT_WARNING = 0.1


def holds(store: Store, entry: Entry) -> bool:
    """Whether this entry's config is its key's best, and of the same origin."""
    best = store.best(entry.key, entry.toolchain)
    if best is None or best.origin != entry.origin:
        return False
    target, shape = get_target(entry.key.target), shape_of(entry.key)
    return target.brief(shape, best.config) == target.brief(shape, entry.config)


class RunRecorder:
    def __init__(self, run: Run, store: Store, costs: Costs) -> None:
        self._run, self._store, self._costs = run, store, costs
        self._target = get_target(run.target)
        self._uncommitted: list[Trial] = []
        self.trial_count = 0
        self.failures: list[Trial] = []
        self.results: list[TokenResult] = []
        self.warnings: list[str] = []

    def _add(
        self,
        state: TokenState,
        config: Config,
        status: Status,
        latency_us: float | None = None,
        noise_us: float | None = None,
        final: bool = False,
        detail: str = "",
    ) -> None:
        values = state.tokens, config, status, latency_us, noise_us, final, detail
        self._uncommitted.append(Trial(self._run.id, self.trial_count, *values))
        self.trial_count += 1

    def commit(self) -> None:
        """Write what has ended. The driver calls this as soon as the next job is under way."""
        if self._uncommitted:
            start = time.monotonic()
            self._store.add_trials(self._uncommitted)
            self._uncommitted = []
            self._costs.committing_s += time.monotonic() - start

    def record(self, state: TokenState, config: Config, latency_us: float) -> None:
        self._add(state, config, Status.OK, latency_us)
        state.note(config, Status.OK, latency_us)

    def record_fault(
        self, state: TokenState, config: Config, fault: Fault, final: bool = False
    ) -> None:
        self._add(state, config, fault.status, final=final, detail=fault.detail)
        self.failures.append(self._uncommitted[-1])
        state.last_fault = str(fault)
        if final:
            state.disqualify(config, fault.status)
        else:
            state.note(config, fault.status, None)
        if config in (state.incumbent, state.default):
            role = "default" if config == state.default else "stored"
            self.warnings.append(f"T={state.tokens}: the {role} config failed ({state.last_fault})")

    def conclude(self, state: TokenState, rounds: Rounds) -> None:
        """Record a token count's finals, and store its winner."""
        incumbent = state.incumbent if state.incumbent in rounds.samples_us else state.default
        winner, verdict, latencies_us, noise_us = decide(rounds.samples_us, incumbent)
        allowed = self._allowed(state, rounds)
        if allowed and winner not in allowed:
            samples_us = {config: rounds.samples_us[config] for config in allowed}
            winner, verdict, _, _ = decide(samples_us, incumbent if incumbent in allowed else None)
        for config, latency_us in latencies_us.items():
            self._add(state, config, Status.OK, latency_us, noise_us, final=True)
        self.commit()
        self.warnings += rounds.warnings
        if (change := drift(rounds.samples_us)) > _DRIFT_WARNING:
            self.warnings.append(
                f"T={state.tokens}: the GPU's speed moved by {change:.0%} during the finals; "
                "it is throttling or shared"
            )
        entry = Entry(
            self._run.key(state.tokens),
            self._as_stored(state, winner),
            self._run.origin,
            latency_us=latencies_us[winner],
            incumbent=self._as_stored(state, incumbent) if incumbent else None,
            incumbent_us=latencies_us.get(incumbent) if incumbent else None,
            default_us=latencies_us.get(state.default) if state.default else None,
            floor_us=rounds.floor_us,
            noise_us=noise_us,
            toolchain=self._toolchain(winner),
            created_at=time.time(),
            run_id=self._run.id,
        )
        stored = self._save(state, entry)
        self.results.append(
            TokenResult(entry, verdict, state.statuses, state.resumed, stored, state.ending)
        )

    def _allowed(self, state: TokenState, rounds: Rounds) -> list[Config]:
        """The finalists that were not rolled back or withdrawn."""
        barred, shape = self._store.barred_configs(self._run.key(state.tokens)), self._run.shape
        return [one for one in rounds.samples_us if self._target.brief(shape, one) not in barred]

    def _as_stored(self, state: TokenState, config: Config) -> Config:
        """In brief. But a stored row that has every field keeps them, so that it stays the same."""
        shape = self._run.shape
        brief = self._target.brief(shape, config)
        if state.stored and self._target.brief(shape, state.stored.config) == brief:
            return state.stored.config
        return brief

    def _toolchain(self, winner: Config) -> Toolchain:
        """With the revision of only the kernels that the winner runs. A sweep names none."""
        run = self._run
        if run.origin == Origin.REPLAYED:
            return run.toolchain
        revision = self._target.revision(run.shape, self._target.brief(run.shape, winner))
        return replace(run.toolchain, kernel_revision=revision)

    def _save(self, state: TokenState, entry: Entry) -> bool:
        best = self._store.best(entry.key, entry.toolchain)
        replayed = entry.origin == Origin.REPLAYED
        protected = replayed and best and best.origin == Origin.MEASURED
        # A GPU skips only an incumbent that it cannot run, but a sweep may simply lack it.
        unrecorded = (
            replayed
            and best
            and self._target.complete(self._run.shape, best.config) not in state.latencies_us
        )
        # Only what the winner was timed against may be replaced outright. If another run has
        # stored something since, the promotion rule decides.
        self._store.offer([entry], force=best == state.stored and not (protected or unrecorded))
        if holds(self._store, entry):
            return True
        kept = "a measured one" if protected else "a better one from another run"
        why = "its config is barred" if self._store.count_barred([entry]) else f"there is {kept}"
        self.warnings.append(f"T={state.tokens}: the result is not stored, as {why}")
        return False
