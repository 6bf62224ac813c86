"""What a poll costs, and what each kind of caller is sent."""

import io
from dataclasses import replace

import httpx
import pytest

from moetune.api import table_bodies
from moetune.api.app import create_app
from moetune.formats import runtime_rows
from moetune.formats.json_table import from_document
from tests.api.services import H100, H200, config, document, entry, for_runtime

RUNTIME = {"device": H100.name, "rows": "runtime"}


def layer(experts, **changes):
    row = entry(**changes)
    return replace(row, key=row.key._replace(experts=experts))


def poll(http, last=None):
    held = {"If-None-Match": last.headers["etag"]} if last else {}
    return http.get("/v1/table", params=RUNTIME, headers=held)


def rows_of(response):
    return runtime_rows.from_lines(io.BytesIO(response.content))[1]


def test_a_runtime_gets_its_devices_table_and_then_only_the_changes(http, store, start):
    http.post("/v1/results", json=document(entry(), entry(64), entry(device=H200.name)))
    first = poll(http)
    assert rows_of(first).best == list(for_runtime(entry(), entry(64)))
    http.post("/v1/results", json=document(entry(512, device=H200.name)))
    assert poll(http, first).status_code == 304

    store.withdraw([entry(64)])
    http.post("/v1/results", json=document(entry(512)))
    added, gone = list(for_runtime(entry(512))), list(for_runtime(entry(64)))
    since = int(first.headers["moetune-snapshot"])
    with httpx.Client(base_url=start(create_app(store))) as restarted:
        for service in (http, restarted):
            assert rows_of(later := poll(service, first)) == (added, gone, gone, since)
            assert poll(service, later).status_code == 304


def test_an_etag_that_is_not_of_this_database_gets_the_whole_table(http, store):
    http.post("/v1/results", json=document(entry()))
    for etag in ('"other:1"', f'"{store.identity()}:999"', '"0123abcd"', "nonsense"):
        rows = rows_of(http.get("/v1/table", params=RUNTIME, headers={"If-None-Match": etag}))
        assert (rows.since, len(rows.best)) == (None, 1)
    assert http.get("/v1/table?rows=runtime").status_code == 422


def test_a_push_has_only_its_own_layer_written_again(http, monkeypatch):
    rows = [layer(experts) for experts in range(8, 40)]
    http.post("/v1/results", json=document(*rows))
    http.get("/v1/table")
    written, write = [], table_bodies.entry_to_record
    monkeypatch.setattr(table_bodies, "entry_to_record", lambda r: written.append(r) or write(r))
    rows[9] = layer(17, latency_us=4000.0, block_m=32)
    http.post("/v1/results", json=document(rows[9]))
    assert from_document(http.get("/v1/table").json()).entries == tuple(rows)
    assert set(written) == {rows[0], rows[9]}  # the first has no comma before it


def test_the_first_release_gets_one_row_of_a_key_and_no_canary_changes_it(http):
    usual, canary = entry(16, 3000.0), entry(16, 7000.0, 32, triton="3.8.0")
    only = entry(64, triton="3.8.0")
    http.post("/v1/results", json=document(usual, canary, only))
    old = http.get("/v1/table")
    assert [row["latency_us"] for row in old.json()["entries"]] == [3000.0, only.latency_us]
    assert old.headers["moetune-withheld"] == "1"
    assert len(http.get("/v1/table?rows=all").json()["entries"]) == 3


def test_a_table_too_large_for_the_first_release_loses_its_incumbents(http, monkeypatch):
    monkeypatch.setattr(table_bodies, "FIRST_RELEASE_MAX_BYTES", 100)
    row = replace(entry(), incumbent=config(32))
    http.post("/v1/results", json=document(row))
    short = http.get("/v1/table", params={"device": H100.name}).json()
    assert (from_document(short).entries, "rows=all" in short["abridged"]) == ((entry(),), True)
    whole = http.get("/v1/table", params={"device": H100.name, "rows": "all"}).json()
    assert from_document(whole).entries == (row,)


def test_filters_narrow_moetunes_own_formats_too(http):
    http.post("/v1/results", json=document(layer(8), layer(16)))
    assert from_document(http.get("/v1/table?experts=8").json()).entries == (layer(8),)
    assert len(http.get("/v1/table?experts=16&format=csv").text.splitlines()) == 2
    assert http.get("/v1/table?dtype=fp16").json()["entries"] == []


@pytest.mark.parametrize("path", ["/", "/static/config.js"])
def test_a_browser_asks_again_for_the_pages_files(http, path):
    assert http.get(path).headers["Cache-Control"] == "no-cache"
