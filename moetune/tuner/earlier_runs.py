"""What earlier runs give a new one: trials to resume from, and finalists to try again."""

from collections.abc import Iterable, Mapping

from moetune.db.store import Store
from moetune.spec import Config, Entry, Run, Status
from moetune.targets import get_target
from moetune.tuner.jobs import Fault
from moetune.tuner.token_state import TokenState

_SAME_COMMAND = ("command", "tokens", "seed", "sweep")


def interrupted_runs(store: Store, run: Run) -> list[Run]:
    """Unfinished runs of the same command under the same software. Limits may differ."""
    return [
        earlier
        for earlier in store.runs(run.shape, run.device.name, run.target, run.routing)
        if earlier.finished_at is None
        and (earlier.origin, earlier.toolchain) == (run.origin, run.toolchain)
        and all(earlier.settings.get(name) == run.settings.get(name) for name in _SAME_COMMAND)
    ]


def resume(store: Store, runs: Iterable[Run], states: Mapping[int, TokenState]) -> None:
    """Count these runs' trials as tried."""
    for run in runs:
        for trial in store.trials(run.id):
            state = states.get(trial.tokens)
            config = get_target(run.target).complete(run.shape, trial.config)
            if state is None or trial.final or config in state.latencies_us:
                continue
            if state.room > 0 or config in state.required:
                state.note(config, trial.status, trial.latency_us)
                state.resumed += 1
                if trial.status != Status.OK:
                    state.last_fault = str(Fault(trial.status, trial.detail))


def old_finalists(store: Store, entries: Iterable[Entry]) -> dict[int, list[Config]]:
    """By token count, the configs that each entry's winner was timed beside, fastest first."""
    run_ids = {entry.key.tokens: entry.run_id for entry in entries}
    found: dict[int, list[Config]] = {}
    for run_id in filter(None, set(run_ids.values())):
        finals = [t for t in store.trials(run_id) if t.final and t.status == Status.OK]
        for trial in sorted(finals, key=lambda trial: trial.latency_us or 0.0):
            if run_ids.get(trial.tokens) == run_id:
                found.setdefault(trial.tokens, []).append(trial.config)
    return found
