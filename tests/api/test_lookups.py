import json
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moetune.errors import MoetuneError
from moetune.formats.json_table import from_document
from tests.api.services import (
    H100,
    H200,
    ODD_NAME,
    config,
    document,
    entry,
    eventually,
    key,
    question,
    report,
)


def ask(http, *args, **more):
    return http.get("/v1/config", params=question(*args, **more))


def test_the_route_gives_the_lookup_commands_document(http, store, cli):
    http.post("/v1/results", json=document(entry(16)))
    shape = ["--experts", 128, "--hidden", 2048, "--ffn", 1024, "--device", "nvidia_h100_80gb_hbm3"]
    for tokens, match in ((16, "exact"), (20, "nearest"), (4096, "default")):
        served = ask(http, tokens, "nvidia_h100_80gb_hbm3").json()
        assert served["match"] == match
        assert served == cli.json("lookup", *shape, "--tokens", tokens, "--db", store.name)


def test_sglangs_int4_file_is_found_by_the_layers_width(http, store, cli, tmp_path):
    row = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 7}
    # Its N counts bytes, which hold two weights each.
    file = tmp_path / "E=128,N=512,device_name=NVIDIA_H100_80GB_HBM3,dtype=int4_w4a16.json"
    file.write_text(json.dumps({"16": row}))
    cli.json("import", "--engine", "sglang", file, "--db", store.name)
    int4 = {"target": "sglang", "dtype": "int4_g128"}
    eventually(lambda: ask(http, **int4).json()["match"] == "exact", 5)
    served = ask(http, **int4).json()
    assert (served["config"], served["ffn"], served["dtype"]) == (row, 1024, "int4_g128")
    assert ask(http, F=512, **int4).json()["match"] == "default"
    layer = ["--experts", 128, "--hidden", 2048, "--ffn", 1024, "--tokens", 16]
    flags = ["--device", H100.name, "--target", "sglang", "--dtype", "int4_g128"]
    assert served == cli.json("lookup", *layer, *flags, "--db", store.name)


def test_staleness_is_judged_against_the_callers_triton(http):
    http.post("/v1/results", json=document(entry(triton="3.6.0")))
    assert [ask(http, triton=v).json()["stale"] for v in ("3.6.0", "3.8.0")] == [False, True]


def test_lookups_follow_the_database_through_promotion_and_rollback(http, store):
    for block_m in (16, 32):
        store.save_best(entry(block_m=block_m))
        eventually(lambda: ask(http).json()["config"] == config(block_m), 5)  # noqa: B023
    store.rollback([key()])
    eventually(lambda: ask(http).json()["config"] == config(16), 5)


def test_bad_questions_name_their_fault(http, store):
    other = entry()
    store.offer([entry(), replace(other, key=other.key._replace(top_k=4))])
    eventually(lambda: ask(http, top_k=4).json()["match"] == "exact")
    for changes, status, words in [
        ({}, 422, "top_k=4; top_k=8"),
        ({"top_k": 129}, 422, "above the expert count"),
        ({"T": -1}, 422, "T must be a whole number"),
        ({"T": 0}, 422, "tokens must be"),
        ({"E": "9" * 5000}, 422, "E must be"),
        ({"F": ""}, 422, "lacks F"),
        ({"topk": 8}, 422, "'topk' is not one of the parameters"),
        ({"dtype": "fp7"}, 422, "dtype must be one of"),
        ({"T": [1, 2]}, 422, "twice"),
        ({"device": "Voodoo 3"}, 404, "unknown device"),
    ]:
        response = http.get("/v1/config", params=question() | changes)
        assert (response.status_code, words in response.json()["detail"]) == (status, True), changes
    assert http.get("/v1/table", params={"device": "Voodoo 3"}).status_code == 404


@pytest.mark.parametrize("form", ["json", "csv"])
def test_a_download_is_what_export_writes(http, store, cli, tmp_path, form):
    http.post("/v1/results", json=document(entry(16), entry(64, device=H200.name)))
    out = tmp_path / f"table.{form}"
    cli.json("export", "--format", form, "--out", out, "--db", store.name)
    for encoding in ("gzip", "identity", "gzip;q=0"):
        got = http.get("/v1/table", params={"format": form}, headers={"Accept-Encoding": encoding})
        assert got.text == out.read_text()
        assert ("content-encoding" in got.headers) == (encoding == "gzip")


def test_the_etag_changes_only_with_that_devices_rows(http):
    http.post("/v1/results", json=document(entry()))
    mine = {"device": H100.name}
    etag = http.head("/v1/table", params=mine).headers["etag"]

    def again(held=etag):
        return http.get("/v1/table", params=mine, headers={"If-None-Match": held})

    assert (again().status_code, again(f'"other", W/{etag}').status_code) == (304, 304)
    http.post("/v1/results", json=document(entry(device=H200.name)))
    assert again().status_code == 304
    http.post("/v1/results", json=document(entry(64)))
    assert from_document(again().json()).entries == (entry(16), entry(64))


def test_a_snapshot_stays_what_it_was(http, store, start):
    from moetune.api.app import create_app

    http.post("/v1/results", json=document(entry()))
    first = http.get("/v1/table")
    pin = {"snapshot": first.headers["moetune-snapshot"]}
    http.post("/v1/results", json=document(entry(16, 4000.0, 32), entry(64), devices=[H200]))
    assert http.get("/v1/table").text != first.text
    restarted = start(create_app(store))
    for later in (
        http.get("/v1/table", params=pin),
        httpx.get(f"{restarted}/v1/table", params=pin),
    ):
        assert (later.text, later.headers["etag"]) == (first.text, first.headers["etag"])
    assert http.get("/v1/table", params={"snapshot": 10**30}).status_code == 404


def test_lookups_outlive_the_database(http, store, monkeypatch):
    http.post("/v1/results", json=document(entry()))

    def fail():
        raise MoetuneError("the database is down")

    with monkeypatch.context() as patch:
        patch.setattr(store, "read", fail)
        eventually(lambda: http.get("/healthz").status_code == 503)
        assert ask(http).json()["match"] == "exact"
        assert http.get("/v1/table").status_code == 200
        assert "moetune_database_up 0.0" in http.get("/metrics").text
    eventually(lambda: http.get("/healthz").json()["status"] == "ok")


def test_metrics_count_and_keep_a_device_name_as_text(http):
    odd = replace(H100, name=ODD_NAME)
    assert http.post("/v1/results", json=document(entry(device=ODD_NAME), devices=[odd])).is_success
    http.post("/v1/misses", json=report(key(512, ODD_NAME)))
    assert ask(http, device=ODD_NAME).json()["device"] == ODD_NAME
    assert ask(http, 17, ODD_NAME).json()["match"] == "nearest"
    assert http.get("/v1/misses", params={"device": "' OR 1=1 --"}).json()["total"] == 0
    http.get("/no/such/page")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["moetune_configs", ODD_NAME] == 1
    assert samples["moetune_misses", "waiting"] == 1
    assert samples["moetune_pushed_entries_total", "added"] == 1
    assert [samples["moetune_lookups_total", m] for m in ("exact", "nearest", "default")] == [
        1,
        1,
        0,
    ]
    assert samples["moetune_request_seconds_count", "GET", "/v1/config", "200"] == 2
    assert samples["moetune_request_seconds_count", "GET", "other", "404"] == 1


def test_neither_the_service_nor_the_client_imports_torch():
    code = (
        "import json, sys, moetune.runtime.client; first = list(sys.modules);"
        "import moetune.api.server; print(json.dumps([first, list(sys.modules)]))"
    )
    client, service = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "triton", "optuna"} & set(service)
    assert not {"sqlalchemy", "fastapi"} & set(client)


def test_a_question_may_be_spelled_as_clients_and_the_command_spell_it(http):
    http.post("/v1/results", json=document(entry(16)))
    plain = ask(http).json()
    assert [ask(http, dtype=name).json() for name in ("BF16", "bfloat16")] == [plain, plain]
    escaped = "device=nvidia%5Fh100+80gb%20hbm3&%45=128&T=%31%36&H=2048&F=1024&top%5Fk=8"
    assert http.get(f"/v1/config?{escaped}").json() == plain


def test_an_empty_filter_filters_nothing(http):
    http.post("/v1/results", json=document(entry(16)))
    for path in ("/v1/table", "/v1/misses", "/dashboard/overview"):
        assert http.get(f"{path}?device=").raise_for_status().text == http.get(path).text


def test_probes_may_use_head(http):
    assert [http.head(path).status_code for path in ("/healthz", "/")] == [200, 200]


def test_a_damaged_row_is_not_the_callers_fault(http, store):
    http.post("/v1/results", json=document(entry(16)))
    with store.write() as connection:
        connection.exec_driver_sql("UPDATE results SET config = '{'")
    answer = http.post("/v1/results", json=document(entry(16, 4000.0, 32)))
    assert (answer.status_code, "is damaged" in answer.text) == (503, True)


def test_an_answer_has_the_headers_of_any_other_json(http):
    answer, health = ask(http), http.get("/healthz")
    assert list(answer.headers) == list(health.headers)
    assert answer.headers["content-type"] == health.headers["content-type"]
    assert int(answer.headers["content-length"]) == len(answer.content)


def test_a_question_is_refused_for_its_first_fault_however_often_it_is_asked(http):
    for query, words in 2 * [
        ("T=1&T=x", "T is given twice"),
        ("T=x&T=1", "T must be a whole number from 1, not 'x'"),
        ("T=x&topk=1", "T must be"),
        ("topk=1&T=x", "'topk' is not"),
    ]:
        assert words in http.get(f"/v1/config?{query}").json()["detail"]
