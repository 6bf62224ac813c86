"""The first release's own code, from git history, in one fleet with today's."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace

import httpx
import pytest

from moetune.runtime.client import Client
from moetune.spec import Origin, UnorderedShape
from moetune.targets import get_target
from tests.api.services import (
    AUTH,
    H100,
    SHAPE,
    SWEEP,
    TOKEN,
    document,
    entry,
    eventually,
    key,
    report,
)
from tests.samples import later_rows

pytestmark = pytest.mark.slow

COMMIT = "b985c6c"
CLIENT = """
import json, sys, time
from moetune.devices import find_device
from moetune.runtime.client import Client
from moetune.table import Query

device = find_device(sys.argv[2])
client = Client(sys.argv[1], device, refresh_s=0.1, start_timeout_s=60)

def ask(tokens, target):
    return client.table.lookup(Query(device.name, 128, tokens, 2048, 1024, 8, target=target))

native, missed = ask(16, "native"), ask(512, "vllm")
client.report_miss(missed.key)
print(json.dumps([client.error, native.match, dict(native.config), missed.match]), flush=True)
deadline = time.monotonic() + 300
while ask(512, "vllm").match != "exact":
    assert time.monotonic() < deadline
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def released_source(pytestconfig, tmp_path_factory):
    archive = ["git", "archive", COMMIT, "moetune"]
    try:
        done = subprocess.run(archive, cwd=pytestconfig.rootpath, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a history that holds {COMMIT}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(released_source):
    """Starts Python on the first release's package."""
    processes = []

    def start(*args):
        environment = os.environ | {"PYTHONPATH": str(released_source), "MOETUNE_TOKEN": TOKEN}
        command = [sys.executable, *map(str, args)]
        processes.append(
            subprocess.Popen(command, cwd=released_source, env=environment, stdout=subprocess.PIPE)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_its_client_and_worker_follow_todays_service(released, url, http):
    config = get_target("native").default_config(H100, SHAPE, 8)  # which uses no newer field
    native = replace(entry(), key=key()._replace(target="native"), config=config)
    assert http.post("/v1/results", json=document(native, *later_rows())).is_success

    client = released("-c", CLIENT, url, H100.name)
    assert json.loads(client.stdout.readline()) == [None, "exact", config, "default"]
    eventually(lambda: http.get("/v1/misses").json()["total"])
    worker = released("-m", "moetune", "worker", url, "--replay", SWEEP, "--trials", 4, "--once")
    assert (worker.wait(300), client.wait(60)) == (0, 0)
    assert http.get("/v1/misses").json()["total"] == 0


def test_todays_client_and_worker_follow_its_service(released, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    service = released("-m", "moetune", "serve", "--db", tmp_path / "old.db", "--port", 0, "--json")
    url = json.loads(service.stdout.readline())["url"]
    client = Client(url, H100, refresh_s=0.1, start_timeout_s=60)
    try:
        client.report_miss(key(shape=UnorderedShape.like(SHAPE)))  # which that service refuses
        client.report_miss(key(512))
        eventually(lambda: httpx.get(f"{url}/v1/misses").json()["total"])
        httpx.post(f"{url}/v1/misses", json=report(key(16)), headers=AUTH).raise_for_status()
        cli.json("worker", url, "--replay", SWEEP, "--trials", 4, "--once")
        rows = eventually(lambda: client.table.entries)
    finally:
        client.close()
    assert [(row.key, row.origin) for row in rows] == [
        (key(tokens), Origin.REPLAYED) for tokens in (16, 512)
    ]
