"""What a later release sends is kept and passed on, and each caller gets what it can read."""

from dataclasses import replace

import pytest

from moetune.db.store import Store
from moetune.formats import csv_table
from moetune.formats.json_table import from_document
from moetune.formats.records import run_to_record, trial_to_record
from moetune.formats.tables import read_table
from moetune.runtime.client import Client
from moetune.spec import Origin, Status
from moetune.spec.evidence import UnknownShape
from moetune.table import Table
from moetune.targets import get_target
from tests.api.services import (
    H100,
    SHAPE,
    document,
    entry,
    eventually,
    for_runtime,
    key,
    question,
    report,
)
from tests.samples import later_rows, run, trial

LATER_KEYS = [row.key for row in later_rows() if row.origin.is_known]
EVERY_ROW = Table([entry(), *later_rows()]).entries


def test_later_rows_go_only_to_callers_that_can_read_them(http, url):
    assert http.post("/v1/results", json=document(*EVERY_ROW)).json()["added"] == 7
    untagged = http.get("/v1/table")
    assert from_document(untagged.json()).entries == (entry(),)
    assert untagged.headers["Moetune-Withheld"] == "6"
    assert "rows=all" in untagged.json()["withheld"]
    assert from_document(http.get("/v1/table?rows=all").json()).entries == EVERY_ROW
    assert csv_table.from_text(http.get("/v1/table?format=csv").text, "t").entries == EVERY_ROW
    client = Client(url, H100, start_timeout_s=30)
    client.close()
    assert client.table.entries == for_runtime(*EVERY_ROW)

    assert http.get("/v1/config", params=question(512)).json()["match"] == "default"
    layers = http.get("/dashboard/overview").json()["layers"]
    shown = [http.get("/dashboard/layer", params=one["layer"]).json()["best"] for one in layers]
    assert sum(map(len, shown)) == 7


def test_later_runs_and_trials_survive_push_merge_export_and_import(http, store, cli, tmp_path):
    runs = []
    for index, row in enumerate(later_rows()):
        later = replace(run(f"run-{index}", UnknownShape.of(row.key)), target=row.key.target)
        runs.append(replace(later, origin=row.origin))
        tried = trial(run_id=later.id, status=Status.named("later"))
        more = {"run": run_to_record(runs[-1]), "trials": [trial_to_record(tried)]}
        assert http.post("/v1/results", json=document(row) | more).json()["trials"] == 1
    cli.json("merge", store.path)
    with Store() as merged:
        assert [(r.key(1), r.origin) for r in merged.runs()] == [(r.key(1), r.origin) for r in runs]
        assert [t.status for r in runs for t in merged.trials(r.id)] == ["later"] * 6
    assert (len(cli.json("list")["entries"]), len(cli.json("list", "--runs")["runs"])) == (6, 6)
    cli.json("export", "--out", tmp_path / "first.csv")
    cli.json("import", tmp_path / "first.csv", "--db", tmp_path / "new.db")
    cli.json("export", "--out", tmp_path / "second.json", "--db", tmp_path / "new.db")
    assert read_table(tmp_path / "second.json").entries == Table(later_rows()).entries


def test_a_miss_is_leased_only_to_a_worker_that_names_its_values(http):
    unordered = key()._replace(target="native", variant="unordered")
    missed = [*LATER_KEYS, unordered]
    assert http.post("/v1/misses", json=report(*missed)).json() == {"queued": 6}
    asked = {"device": H100.name, "targets": ["native", "vllm"], "ops": ["experts", "grouped_mm"]}
    assert http.post("/v1/leases", json=asked).json()["id"] is None
    for one in missed:
        knows = {
            "targets": [one.target],
            "ops": [one.op],
            "variants": {one.op: [one.variant]},
            "dtypes": [one.dtype],
            "activations": [one.activation],
        }
        assert http.post("/v1/leases", json=asked | knows).json()["misses"] == [one._asdict()]


def test_configs_leave_without_the_fields_at_their_defaults(http, store):
    native = get_target("native")
    brief = native.default_config(H100, SHAPE, 16)
    full = native.complete(SHAPE, brief)
    assert (full["up_splits"], "up_splits" in brief) == (1, False)
    store.save_best(
        replace(entry(), key=key()._replace(target="native"), config=full, incumbent=full)
    )
    [sent] = eventually(lambda: http.get("/v1/table").json()["entries"])
    assert (sent["config"], sent["incumbent"]) == (brief, brief)
    assert http.get("/v1/config", params=question()).json()["config"] == brief
    assert http.post("/v1/results", json={"entries": [sent]}).json()["unchanged"] == 1


@pytest.mark.parametrize(
    "change", [{"config": entry(block_m=17).config}, {"origin": Origin.named("later")}]
)
def test_a_miss_whose_row_is_unusable_is_queued_but_not_tuned_in_a_loop(http, store, change):
    store.save_best(replace(entry(), **change))
    eventually(lambda: http.get("/healthz").json()["snapshot"])
    assert http.post("/v1/misses", json=report(key())).json() == {"queued": 1}
    asked = {"device": H100.name, "targets": ["vllm"]}
    lease = http.post("/v1/leases", json=asked).json()
    http.post(f"/v1/leases/{lease['id']}/release", json={})
    [miss] = http.get("/v1/misses").json()["misses"]
    assert (miss["state"], "not usable" in miss["error"]) == ("failed", True)


def test_a_body_must_be_utf_8(http):
    refused = http.post("/v1/results", content='{"entries": []}'.encode("utf-16"))
    assert (refused.status_code, "not UTF-8" in refused.text) == (422, True)
