"""Re-timing the stale rows that a service has leased to a worker."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.record_fields import validate
from moetune.formats.records import TrialRecord, entry_from_record, read_all, run_from_record
from moetune.spec import Entry, Run, Trial
from moetune.table.retiming import can_retime
from moetune.tuner.request import TuneRequest
from moetune.tuner.revalidate import Revalidation, Revalidator


class StaleRows(NamedTuple):
    """Rows of one layer, with the finalists of their runs."""

    entries: list[Entry]
    runs: list[Run]
    trials: list[Trial]


def read_stale_rows(document: Mapping[str, object]) -> StaleRows:
    entries = read_all(document["entries"], "entries", entry_from_record)
    runs = read_all(document["runs"], "runs", run_from_record)
    trials = read_all(document["trials"], "trials", lambda one: validate(TrialRecord, one).read())
    # A service's text must never name a file here, as a routing profile or a run's settings can.
    if not all(map(can_retime, entries)):
        raise InputError("a leased row cannot be re-timed")
    runs = [replace(run, settings={"seed": run.settings.get("seed")}) for run in runs]
    return StaleRows(entries, runs, trials)


@contextmanager
def store_of(stale: StaleRows) -> Iterator[Store]:
    """A store of these rows alone. In the worker's own, other rows might be the incumbents."""
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder) / "stale.db") as store:
        store.offer(stale.entries, runs=stale.runs, trials=stale.trials, force=True)
        yield store


def retime(store: Store, stale: StaleRows, gpu: int, sweep: Path | None) -> Revalidation:
    revalidator = Revalidator(store, gpus=(gpu,))
    if sweep is None:
        return revalidator.on_gpu(stale.entries)
    return revalidator.from_sweep(TuneRequest(replay=sweep), stale.entries)


def shortfall(outcome: Revalidation) -> str | None:
    """Why some stale row got no result."""
    reasons = {entry.key.tokens: why for entry, why in outcome.skipped}
    for report in outcome.reports:
        reasons |= report.missing
    return "; ".join(f"T={tokens}: {why}" for tokens, why in reasons.items()) or None
