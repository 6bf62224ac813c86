"""The service as the process that people run."""

import itertools
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from moetune.db.store import Store
from tests.api.services import TOKEN, document, entry, eventually, question, serving

ROWS = 20


def batch(index):
    return [entry(index * ROWS + offset + 1, 1e6) for offset in range(ROWS)]


@pytest.mark.slow
def test_kill_9_during_pushes_loses_nothing_acknowledged(location, tmp_path):
    acknowledged, numbers = set(), itertools.count()

    def push_until_killed(http):
        with suppress(httpx.TransportError):
            for index in numbers:
                http.post("/v1/results", json=document(*batch(index))).raise_for_status()
                acknowledged.add(index)

    for wanted in (8, 25):  # the second service starts on what the first left behind
        with serving(location, tmp_path) as service, ThreadPoolExecutor(4) as pool:
            pushers = [pool.submit(push_until_killed, service.http) for _ in range(4)]
            try:
                eventually(lambda: len(acknowledged) >= wanted)  # noqa: B023
            finally:
                service.process.kill()
            for pusher in pushers:
                pusher.result()

    with Store(location) as store:
        stored = set(store.table().entries)
    for index in range(next(numbers)):
        found = len(stored.intersection(batch(index)))
        assert found == ROWS if index in acknowledged else found in (0, ROWS)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_full_disk_is_named_and_the_database_stays_whole(tmp_path):
    import resource
    import sqlite3

    path, unlimited = tmp_path / "service.db", resource.RLIM_INFINITY
    with serving(path, tmp_path) as service:
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (400_000, unlimited))
        for index in range(1000):
            response = service.http.post("/v1/results", json=document(*batch(index)))
            if not response.is_success:
                break
        assert (response.status_code, "disk" in response.json()["detail"]) == (503, True)
        assert service.http.get("/v1/config", params=question(1)).json()["match"] == "exact"
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert connection.execute("SELECT count(*) FROM results").fetchone() == (index * ROWS,)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert (
            service.http.post("/v1/results", json=document(*batch(index))).json()["added"] == ROWS
        )


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_the_log_is_json_without_the_token(
    location, tmp_path
):
    # The slow phase explores the checks that come before the database, so once is enough.
    phases = "examples,fuzzing" if "://" in location else "examples,coverage,fuzzing"
    with serving(location, tmp_path, "--log-reads") as service:
        assert service.url.startswith("http://127.0.0.1:")
        service.http.post("/v1/results", json=document(entry()))
        service.http.get(f"/{TOKEN}", params={"token": TOKEN})
        done = subprocess.run(
            [
                sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json",
                "--checks", "not_a_server_error", "--phases", phases,
                "--max-examples", "15", "--seed", "1", "--suppress-health-check", "all",
                "--header", f"Authorization: Bearer {TOKEN}",
            ],
            cwd=tmp_path, capture_output=True, text=True,
        )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    assert service.process.returncode == 0  # after SIGTERM
    log = service.log.read_text()
    requests = [line for line in map(json.loads, log.splitlines()) if line["event"] == "request"]
    assert TOKEN not in log
    assert max(line["status"] for line in requests) < 500
    reached = {line["route"] for line in requests if line["status"] == 200}
    assert reached >= {"/v1/config", "/v1/table", "/v1/results", "/v1/misses", "/v1/leases"}


def test_serve_refuses_a_busy_port_and_a_damaged_database(cli, tmp_path):
    path = tmp_path / "service.db"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli.refused(
            "serve", "--db", path, "--port", taken.getsockname()[1]
        )
    assert not path.exists()
    path.write_text("not a database" * 100)
    assert "damaged" in cli.refused("serve", "--db", path, "--port", 0)
