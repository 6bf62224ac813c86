"""Uploading a stored run."""

from dataclasses import replace

from moetune.db.results import Outcome
from moetune.db.store import Store
from moetune.db.winners import batches
from moetune.errors import InputError, MoetuneError
from moetune.fleet.service import Service
from moetune.formats.json_table import to_document
from moetune.formats.records import run_to_record, trial_to_record
from moetune.table import Table
from moetune.table.toolchains import release_of, triton_release
from moetune.table.verdicts import brief_entry

_MAX_DETAIL_LENGTH = 2000  # keeps a batch of compiler messages within the service's body limit


def check_push(url: str, token: str | None) -> None:
    """Raise now what would keep a push from working, rather than after tuning."""
    with Service(url, token) as service:
        service.post("/v1/results", {"entries": []}, retry=False)


def push_run(url: str, token: str | None, store: Store, run_id: str) -> dict[str, int]:
    """Upload a run, its trials and the best configs at its token counts. Safe to repeat.

    Returns the count of each outcome: `added`, `promoted`, `kept` and `unchanged`.
    """
    with Service(url, token) as service:
        return upload_run(service, store, run_id)


def upload_run(service: Service, store: Store, run_id: str) -> dict[str, int]:
    run = store.run(run_id)
    if run is None:
        raise InputError(f"{store.name} holds no run {run_id}")
    trials = store.trials(run_id)
    tried = {trial.tokens for trial in trials}
    # Where the incumbent held its place, the best config comes from an earlier run.
    table = store.table(run.device.name, experts=run.shape.experts, ffn=run.shape.ffn)
    rows = table.layers.get(run.key(1).layer, ())
    own = [row for row in rows if release_of(row) == triton_release(run.toolchain.triton)]
    entries = [brief_entry(row) for row in own if row.run_id == run_id or row.key.tokens in tried]
    head = {"run": run_to_record(run)}
    answer = service.post("/v1/results", head | to_document(Table(entries, [run.device])))
    if not all(isinstance(answer.get(outcome), int) for outcome in Outcome):
        raise MoetuneError(f"{service.url} did not answer as a moetune service does")
    for batch in batches(trials):
        short = [replace(trial, detail=trial.detail[:_MAX_DETAIL_LENGTH]) for trial in batch]
        records = [trial_to_record(trial) for trial in short]
        service.post("/v1/results", head | {"entries": [], "trials": records})
    return {outcome.value: answer[outcome] for outcome in Outcome}
