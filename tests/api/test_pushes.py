import copy
import json
import socket
import time
from dataclasses import replace

import httpx
import pytest

from moetune.api.app import create_app
from moetune.api.results import MAX_ROWS
from moetune.api.writes import MAX_BODY_BYTES
from moetune.formats.records import run_to_record, trial_to_record
from moetune.ops import get_op
from moetune.spec import DEFAULT_TOKENS, Entry, Origin, Run, Status, Toolchain, Trial
from moetune.targets import get_target
from tests.api.services import (
    AUTH,
    H100,
    SHAPE,
    TOKEN,
    config,
    document,
    entry,
    key,
    question,
    report,
)

WRITES = ["/v1/results", "/v1/misses", "/v1/leases", "/v1/leases/a/renew", "/v1/leases/a/release"]
WRITES += ["/v1/rollback", "/v1/withdraw", "/v1/allow"]
RUN = Run("run-1", H100, SHAPE, "vllm", "uniform", Origin.MEASURED, Toolchain("3.6.0"), 1.7e9)
TRIAL = Trial(RUN.id, 0, 16, config(), Status.OK, 5000.0)


def test_every_write_needs_the_token(url, start, store):
    closed = start(create_app(store, None))
    body = document(entry()) | report(key())
    with httpx.Client() as http:
        paths = http.get(f"{url}/openapi.json").json()["paths"]
        assert {p.replace("{lease_id}", "a") for p in paths if "post" in paths[p]} == set(WRITES)
        for path in WRITES:
            for header in ("", "Bearer", TOKEN, f"Bearer {TOKEN[:-1]}", "Bearer é", "Bearer None"):
                headers = {b"Authorization": header.encode()}
                assert http.post(url + path, json=body, headers=headers).status_code == 401
            refused = http.post(closed + path, json=body, headers=AUTH)
            assert (refused.status_code, "MOETUNE_TOKEN" in refused.text) == (403, True)
    assert store.snapshot_number() == 0


def test_pushes_follow_the_promotion_rule_and_repeat_harmlessly(http, store):
    def push(latency_us, block_m):
        counts = http.post("/v1/results", json=document(entry(16, latency_us, block_m))).json()
        [outcome] = [name for name in ("added", "promoted", "kept", "unchanged") if counts[name]]
        return outcome, http.get("/v1/config", params=question()).json()["config"]["BLOCK_SIZE_M"]

    assert push(5000.0, 16) == ("added", 16)
    assert push(5000.0, 16) == ("unchanged", 16)
    assert push(4995.0, 32) == ("kept", 16)  # within the noise
    assert push(4000.0, 32) == ("promoted", 32)
    assert push(5000.0, 16) == ("kept", 32)
    assert len(store.history(key())) == 1


def test_one_bad_row_stores_nothing(http, store):
    good = entry(1)
    for bad, words in [
        (replace(entry(), config=config(block_m=17)), "BLOCK_SIZE_M"),
        (replace(entry(), config=config(256, BLOCK_SIZE_K=256, num_stages=5)), "shared memory"),
        (replace(entry(), config=config(17), origin=Origin.IMPORTED), "BLOCK_SIZE_M"),
        (replace(entry(), key=key()._replace(target="native")), "config"),
        (replace(entry(latency_us=0.1), key=key()._replace(dtype="fp7")), "one launch"),
        (entry(4096, latency_us=300.0), "physical floor"),  # its FLOPs alone take 417 us
        (entry(latency_us=1e9), "more than a minute"),
        (entry(latency_us=None), "latency_us is missing"),
        (entry(device="Voodoo 3"), "unknown device"),
        (replace(entry(), created_at=time.time() + 1e6), "future"),
    ]:
        body = document(good)
        body["entries"] += document(bad)["entries"]
        response = http.post("/v1/results", json=body)
        assert response.status_code == 422, bad
        assert words in response.json()["detail"]
        assert "entries[1]" in response.json()["detail"]
    for trial in (replace(TRIAL, latency_us=0.5), replace(TRIAL, run_id="another")):
        body = document(good) | {"run": run_to_record(RUN), "trials": [trial_to_record(trial)]}
        assert "trials[0]" in http.post("/v1/results", json=body).json()["detail"]
    assert (store.snapshot_number(), store.runs()) == (0, [])


def test_the_native_default_at_the_floor_is_plausible(http):
    rules, rows = get_target("native"), []
    for tokens in DEFAULT_TOKENS:
        least_us = get_op(SHAPE.op).floor_us(SHAPE, tokens, H100)
        native = key(tokens)._replace(target="native")
        rows.append(
            Entry(native, rules.default_config(H100, SHAPE, tokens), Origin.MEASURED, least_us)
        )
    assert http.post("/v1/results", json=document(*rows)).json()["added"] == len(rows)


def test_an_engines_own_rows_can_be_pushed(http, store):
    row = replace(entry(latency_us=None), origin=Origin.IMPORTED)
    row = replace(row, key=row.key._replace(hidden=None, top_k=None, dtype="int4_w4a16"))
    assert http.post("/v1/results", json=document(row)).json()["added"] == 1
    assert store.table().entries == (row,)


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for name in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[name], (*path, name))


@pytest.mark.parametrize("route", ["/v1/results", "/v1/misses", "/v1/leases"])
def test_no_value_in_any_field_is_a_server_error(http, route):
    body = {
        "/v1/results": document(entry(), devices=[H100])
        | {"run": run_to_record(RUN), "trials": [trial_to_record(TRIAL)]},
        "/v1/misses": report(key()),
        "/v1/leases": {"device": "a", "worker": "b", "ttl_s": 9, "targets": ["c"], "only": []},
    }[route]
    assert http.post(route, json=body).status_code == 200
    for path in _places({"body": body}):
        for odd in (None, 0, 10**400, float("nan"), "\ud800\0", [{}]) if path else ():
            parent = root = copy.deepcopy({"body": body})
            for name in path[:-1]:
                parent = parent[name]
            parent[path[-1]] = odd
            response = http.post(route, content=json.dumps(root["body"]))
            assert response.status_code in (200, 422), (path, odd)
    assert http.get("/v1/table").is_success


def test_limits_are_met_with_413(http, url):
    assert http.post("/v1/results", json={"entries": [{}] * (MAX_ROWS + 1)}).status_code == 413
    assert http.post("/v1/misses", json={"misses": [{}] * 1001}).status_code == 413
    unannounced = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert http.post("/v1/results", content=unannounced).status_code == 413
    for text in ("[" * 100_000, "", "{", "\0\1"):
        assert http.post("/v1/results", content=text).status_code == 422
    # The answer must come although the announced body never does.
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=20) as connection:
        connection.sendall(
            f"POST /v1/results HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n"
            f"Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 413"
