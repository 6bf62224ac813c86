import asyncio
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from fastapi import Response

from moetune.errors import InputError
from moetune.formats.tables import read_table
from moetune.runtime import client as client_module
from moetune.runtime.client import Client
from moetune.table import Query
from tests.api.conftest import http, start, store, url
from tests.api.services import (
    H100,
    H200,
    SHAPE,
    TOKEN,
    config,
    document,
    entry,
    eventually,
    key,
    report,
)
from tests.samples import gemm

__all__ = ["http", "start", "store", "url"]  # the service's fixtures


@pytest.fixture
def connect(tmp_path):
    clients = []

    def connect(url, device=H100, **options):
        usual = {"token": TOKEN, "cache_dir": tmp_path / "cache", "start_timeout_s": 30}
        clients.append(Client(url, device, refresh_s=0.02, **usual | options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


class Impostor:
    """A service that answers as it is told to."""

    def __init__(self):
        self.calls, self.hangs = 0, False
        self.response = Response(json.dumps(document(entry())))

    async def __call__(self, scope, receive, send):
        while self.hangs:
            await asyncio.sleep(0.02)
        self.calls += 1
        await self.response(scope, receive, send)


@pytest.fixture
def impostor(start):
    app = Impostor()
    app.url = start(app, lifespan="off")
    yield app
    app.hangs = False


def match(client, tokens=16):
    return client.table.lookup(Query.of(client.device.name, SHAPE, tokens, "vllm")).match


def test_it_starts_with_its_devices_rows_and_follows_changes(url, http, connect):
    http.post("/v1/results", json=document(entry(), entry(device=H200.name)))
    seen = []
    client = connect(url, on_change=lambda: seen.append(1))
    assert (client.table.entries, client.error) == ((entry(),), None)
    http.post("/v1/results", json=document(entry(512)))
    eventually(lambda: match(client, 512) == "exact")
    eventually(lambda: 'route="/v1/table",status="304"' in http.get("/metrics").text)
    eventually(lambda: len(seen) == 2)


def test_a_pinned_client_keeps_its_snapshot(url, http, connect):
    number = http.post("/v1/results", json=document(entry())).json()["snapshot"]
    early = connect(f"{url}?snapshot={number}")
    http.post("/v1/results", json=document(entry(16, 4000.0, 32)))
    late, free = connect(f"{url}/?snapshot={number}"), connect(url)
    assert free.table.entries[0].config == config(32)
    assert early.table.entries == late.table.entries == (entry(),)
    assert early.snapshot == late.snapshot == number
    assert "no snapshot 99" in connect(f"{url}?snapshot=99").error


def test_a_config_that_the_local_device_cannot_run_is_not_used(url, http, connect):
    large = replace(entry(), config=config(128, BLOCK_SIZE_N=128, BLOCK_SIZE_K=128))
    assert http.post("/v1/results", json=document(large, devices=[H100])).is_success
    assert match(connect(url)) == "exact"
    assert match(connect(url, replace(H100, smem_bytes=48 * 1024))) == "default"


def test_misses_are_counted_even_for_a_device_that_the_service_has_never_seen(url, http, connect):
    client = connect(url, replace(H100, name="New GPU"))
    assert client.error is None
    for _ in range(5):
        client.report_miss(key(device="New GPU"))
    eventually(lambda: [m["count"] for m in http.get("/v1/misses").json()["misses"]] == [5])


def test_a_wrong_token_does_not_stop_updates(url, http, connect):
    client = connect(url, token="wrong")
    client.report_miss(key())
    eventually(lambda: "401" in (client.error or ""))
    http.post("/v1/results", json=document(entry()))
    eventually(lambda: match(client) == "exact")


def test_garbage_changes_neither_the_table_nor_its_copy(impostor, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_TABLE_BYTES", 500_000)
    client, good = connect(impostor.url), impostor.response
    [copy] = (tmp_path / "cache").iterdir()
    broken = document(entry(512))
    broken["entries"][0]["tokens"] = -1
    for response in [
        Response("<html>Sign in</html>"),
        Response(good.body[:-20]),
        Response(json.dumps(broken)),
        Response(json.dumps(document() | {"format_version": 99})),
        Response('{"a":' * 50_000),
        Response(good.body + b" " * 500_000),
        Response(b"\xff\x00", headers={"Content-Encoding": "gzip"}),
        Response(good.body, 500),
    ]:
        impostor.response = response
        eventually(lambda: client.error)
        assert client.table.entries == read_table(copy).entries == (entry(),)
        impostor.response = good
        eventually(lambda: client.error is None)


def test_a_hanging_service_leaves_the_copy_on_disk_in_use(impostor, connect, tmp_path):
    connect(impostor.url).close()
    impostor.hangs = True
    client = connect(impostor.url, start_timeout_s=0.05)
    client.report_miss(key(512))
    assert (match(client), "no answer" in client.error) == ("exact", True)
    client.close()

    [copy] = (tmp_path / "cache").glob("snapshot-*")
    copy.write_text(copy.read_text()[:50])
    client = connect(impostor.url, start_timeout_s=0.05)
    assert match(client) == "default"
    impostor.hangs = False
    eventually(lambda: match(client) == "exact")


def test_failures_are_retried_ever_more_slowly(impostor, connect):
    impostor.response = Response("", 503)
    connect(impostor.url)
    threading.Event().wait(0.8)
    assert impostor.calls <= 6  # 40 without back-off


def test_an_unwritable_cache_costs_only_the_copy(impostor, connect, tmp_path):
    (tmp_path / "file").touch()
    client = connect(impostor.url, cache_dir=tmp_path / "file")
    assert (match(client), client.error) == ("exact", None)


def test_a_forked_child_goes_on_and_a_short_job_reports_as_it_exits(url, http):
    script = """
import os, sys
from moetune.runtime.client import Client
from tests.api.conftest import http, start, store, url
from tests.samples import gemm
from tests.api.services import H100, eventually, key
client = Client(sys.argv[1], H100, refresh_s=0.05, start_timeout_s=30)
if os.fork() == 0:
    client.report_miss(key())
    eventually(lambda: client.table.entries)
    sys.exit(7)
code = os.waitstatus_to_exitcode(os.wait()[1])
idle = Client(sys.argv[1], H100, refresh_s=3600, start_timeout_s=30)
idle.report_miss(key(512))
sys.exit(code)
"""
    environment = os.environ | {"MOETUNE_TOKEN": TOKEN, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script, url], env=environment) as process:
        [miss] = eventually(lambda: http.get("/v1/misses").json()["misses"])
        assert miss.items() >= report(key())["misses"][0].items()
        http.post("/v1/results", json=document(entry()))
    assert process.returncode == 7
    eventually(lambda: [m["tokens"] for m in http.get("/v1/misses").json()["misses"]] == [512])


@pytest.mark.parametrize(
    "bad", ["", "http://", "http://a:b", "http://u:p@a", "http://a?snapshot=x"]
)
def test_a_malformed_url_is_refused(bad):
    with pytest.raises(InputError, match="must be like"):
        Client(bad, H100)


def test_a_refused_gemm_does_not_cost_the_layers_misses(url, http):
    client = Client(url, H100, token=TOKEN, refresh_s=0.1, start_timeout_s=30)
    try:
        client._misses = {gemm(top_k=8).key: 1, key(): 1}
        [miss] = eventually(lambda: http.get("/v1/misses").json()["misses"])
    finally:
        client.close()
    assert miss["op"] == "experts"
