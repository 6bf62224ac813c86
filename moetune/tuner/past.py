"""What earlier runs give a new one: trials to resume from, finalists to try again, and sweeps."""

from collections import Counter
from collections.abc import Iterable, Mapping

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.sweep import Measurement, Sweep
from moetune.spec import Config, Entry, Origin, Run, Status
from moetune.tuner.jobs import Fault
from moetune.tuner.track import Track

_SAME_COMMAND = ("command", "tokens", "seed", "sweep")


def interrupted_runs(store: Store, run: Run) -> list[Run]:
    """Unfinished runs of the same command under the same software. The budget may differ."""
    return [
        earlier
        for earlier in store.runs(run.shape, run.device.name, run.target, run.routing)
        if earlier.finished_at is None
        and (earlier.origin, earlier.toolchain) == (run.origin, run.toolchain)
        and all(earlier.settings.get(name) == run.settings.get(name) for name in _SAME_COMMAND)
    ]


def resume(store: Store, runs: Iterable[Run], tracks: Mapping[int, Track]) -> None:
    """Count these runs' trials as tried."""
    for run in runs:
        for trial in store.trials(run.id):
            track = tracks.get(trial.tokens)
            if track is None or trial.final or trial.config in track.latencies_us:
                continue
            if track.room > 0 or trial.config in track.required:
                track.note(trial.config, trial.status, trial.latency_us)
                track.resumed += 1
                if trial.status != Status.OK:
                    track.last_fault = str(Fault(trial.status, trial.detail))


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


def latest_search(store: Store) -> Run | None:
    for run in reversed(store.runs()):
        if run.origin == Origin.MEASURED and run.settings.get("command") != "revalidate":
            return run
    return None


def as_sweep(store: Store, run: Run) -> Sweep:
    """A run's trials, with those that it resumed from."""
    if run.shape.op != "experts":
        raise InputError(f"a sweep records an expert layer, and run {run.id} is of {run.shape.op}")
    if run.shape.variant:
        raise InputError(f"a sweep records the ordered layer, and run {run.id} is unordered")
    if run.routing != "uniform":
        raise InputError(f"a sweep has uniform routing, and run {run.id} has {run.routing}")
    resumed = run.settings.get("resumes")
    run_ids = [*(map(str, resumed) if isinstance(resumed, list) else ()), run.id]
    trials = [trial for run_id in run_ids for trial in store.trials(run_id)]
    if not trials:
        raise InputError(f"run {run.id} has no trials")
    # An engine's own config may have further fields, for which the file has no columns.
    fields = Counter(frozenset(trial.config) for trial in trials).most_common(1)[0][0]
    trials = [trial for trial in trials if trial.config.keys() == fields]
    rows: dict[int, dict[Config, Measurement]] = {}
    for trial in trials:
        found = rows.setdefault(trial.tokens, {})
        if not trial.final or trial.status != Status.OK:
            found[trial.config] = Measurement(trial.status, trial.latency_us)
        elif trial.config in found:
            found[trial.config] = found[trial.config]._replace(retimed_us=trial.latency_us)
    columns = tuple(trials[0].config)
    return Sweep(run.device.name, run.target, run.shape, run.toolchain.triton, columns, rows)
