import asyncio
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from fastapi import Request, Response

from moetune.api.app import create_app
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.runtime_rows import MEDIA_TYPE
from moetune.runtime import exchange
from moetune.runtime.client import Client
from moetune.runtime.table_copy import TableCopy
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
    for_runtime,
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
    assert (client.table.entries, client.error) == (for_runtime(entry()), None)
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
    assert early.table.entries == late.table.entries == for_runtime(entry())
    assert early.snapshot == late.snapshot == number
    with pytest.raises(InputError, match="no snapshot 99"):
        connect(f"{url}?snapshot=99")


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
    monkeypatch.setattr(exchange, "MAX_TABLE_BYTES", 500_000)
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
        Response(copy.read_bytes()[:-6], media_type=MEDIA_TYPE),
        Response(copy.read_bytes().replace(b"[[16,0,", b"[[16,1,"), media_type=MEDIA_TYPE),
        Response(copy.read_bytes().replace(b'"since":null', b'"since":7'), media_type=MEDIA_TYPE),
    ]:
        impostor.response = response
        eventually(lambda: client.error)
        assert client.table.entries == (entry(),)
        assert TableCopy(copy).load()[0].entries == for_runtime(entry())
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
from moetune.runtime.table_copy import TableCopy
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


class Switch:
    """One address, behind which the application can be exchanged."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


def test_it_follows_withdrawals_and_rollbacks_and_so_does_its_copy(url, store, connect, tmp_path):
    rows = [entry(), entry(64), entry(64, 7000.0, 32, triton="3.8.0")]
    store.offer(rows)
    client = connect(url)
    eventually(lambda: len(client.table.entries) == 3)
    for change in [
        lambda: store.offer([entry(16, 4000.0, 32)]),
        lambda: store.rollback([key()]),
        lambda: store.withdraw(rows[2:]),
        lambda: store.withdraw(rows[:2]),
        lambda: store.allow(rows),
    ]:
        change()
        stored = store.table()
        eventually(lambda: client.snapshot == store.snapshot_number())
        copy = TableCopy(client._copy.path)
        eventually(lambda copy=copy: copy.load()[1].snapshot == client.snapshot)
        for held in (client.table, copy.load()[0]):
            assert held.entries == for_runtime(*stored.entries)
            assert set(held.withdrawn) == set(for_runtime(*stored.withdrawn))


def test_another_database_at_the_address_replaces_the_table_and_breaks_a_pin(
    store, start, connect, tmp_path
):
    store.offer([entry()])
    switch = Switch(create_app(store))
    url = start(switch, lifespan="off")
    pinned = f"{url}?snapshot={store.snapshot_number()}"
    free, _ = connect(url), connect(pinned)
    with Store(tmp_path / "other.db") as other:
        other.offer([entry(64)])
        assert other.snapshot_number() == store.snapshot_number()
        switch.app = create_app(other)
        eventually(lambda: free.table.entries == for_runtime(entry(64)))
        with pytest.raises(InputError, match="not the table that it was"):
            connect(pinned)


def test_reads_follow_a_redirect_and_writes_name_it(store, start, connect):
    store.offer([entry()])
    service, tokens = create_app(store, TOKEN), []

    async def watched(scope, receive, send):
        tokens.append(Request(scope).headers.get("authorization"))
        await service(scope, receive, send)

    moved_to = start(watched, lifespan="off")

    async def moved(scope, receive, send):
        place = f"{moved_to}{scope['path']}?{scope['query_string'].decode()}"
        await Response("", 301, {"Location": place})(scope, receive, send)

    client = connect(start(moved, lifespan="off"))
    assert (match(client), client.error) == ("exact", None)
    client.report_miss(key(512))
    assert f"a redirect to {moved_to}/v1/misses" in eventually(lambda: client.error)
    assert (set(tokens), client._misses) == ({None}, {key(512): 1})


def test_one_layers_token_counts_leave_room_for_another_layer(url, http, tmp_path):
    client = Client(url, H100, token=TOKEN, cache_dir=tmp_path, refresh_s=3600, start_timeout_s=30)
    for tokens in range(1, 10_001):
        client.report_miss(key(tokens))
    client.report_miss(key(shape=replace(SHAPE, experts=64)))
    client.close()
    queued = eventually(lambda: http.get("/v1/misses").json()["misses"])
    assert {miss["experts"] for miss in queued} == {64, 128}
    assert sum(miss["count"] for miss in queued) == 10_001


def run_script(script, *args):
    environment = os.environ | {"MOETUNE_TOKEN": TOKEN, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, *args], env=environment, check=True, timeout=120)


def test_children_that_skip_atexit_report_their_misses(url, http):
    script = """
import multiprocessing, os, sys
from moetune.runtime import client as module
from tests.api.services import H100, eventually, key
module._EXIT_TIMEOUT_S = 30
client = module.Client(sys.argv[1], H100, refresh_s=3600, start_timeout_s=30)
if os.fork() == 0:
    client._attempted.wait()
    client.report_miss(key(1))
    eventually(lambda: not client._misses)
    os._exit(0)
os.wait()
module._URGENT_MISSES = 0
def work():
    client._attempted.wait()
    client.report_miss(key(2))
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
"""
    run_script(script, url)
    assert sorted(miss["tokens"] for miss in http.get("/v1/misses").json()["misses"]) == [1, 2]


def test_a_fork_while_another_thread_waits_for_the_service_does_not_hang_the_child():
    script = """
import os, signal, socket, threading
import moetune.runtime.client
from moetune.runtime.resolver import Resolver
from tests.api.services import H100
silent = socket.create_server(("127.0.0.1", 0))
resolver = Resolver(f"http://127.0.0.1:{silent.getsockname()[1]}")
threading.Thread(target=resolver.open, args=[H100]).start()
connection = silent.accept()
if os.fork() == 0:
    signal.alarm(30)
    resolver.open(H100)
    os._exit(0)
assert os.wait()[1] == 0
"""
    run_script(script)


def test_configure_refuses_a_snapshot_that_does_not_exist(url):
    import moetune

    with pytest.raises(InputError, match="no snapshot 999"):
        moetune.configure(f"{url}?snapshot=999")
