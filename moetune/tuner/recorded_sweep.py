"""A stored run's trials as a sweep, to replay it or to fit priors on it."""

from collections import Counter

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.sweep import Measurement, Sweep
from moetune.spec import Config, Origin, Run, Status
from moetune.tuner.request import fits_a_sweep


def latest_search(store: Store) -> Run | None:
    for run in reversed(store.runs()):
        if run.origin == Origin.MEASURED and run.settings.get("command") != "revalidate":
            return run
    return None


def as_sweep(store: Store, run: Run) -> Sweep:
    """A run's trials, with those that it resumed from."""
    if not fits_a_sweep(run.shape):
        problem = run.shape.describe()
        raise InputError(f"a sweep records the ordinary layer, and run {run.id} is of {problem}")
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
