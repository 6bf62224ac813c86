"""Tuner processes that are killed, interrupted, or run side by side."""

import json
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from moetune.db.store import Store
from tests.tuner.common import BEST, SWEEPS
from tests.tuner.processes import python, service


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_trials(store):
    return [trial for run in store.runs() for trial in store.trials(run.id)]


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_killed_run_leaves_no_process_and_resumes(rig, store, tmp_path, ending):
    options = {"log": str(log := tmp_path / "log"), "pause_s": 0.2}
    with python("tests.tuner.rig", tmp_path / "tuner.db", json.dumps(options)) as tuner:
        wait_for(lambda: len(all_trials(store)) >= 6)
        workers = descendants(tuner.pid)
        os.kill(tuner.pid, ending)
        assert tuner.wait(30) == -ending
    assert len(workers) >= 3
    wait_for(lambda: not any(map(is_running, workers)))
    committed = {(trial.tokens, trial.config) for trial in all_trials(store)}
    assert len(log.read_text().splitlines()) - len(committed) <= 1

    report = rig.tune(store, tokens=(4, 8))
    assert sum(result.resumed for result in report.results) == len(committed)
    assert not committed & {
        (t.tokens, t.config) for t in store.trials(report.run.id) if not t.final
    }
    assert [entry.config for entry in report.entries] == [BEST, BEST]
    assert all(run.finished_at for run in store.runs())
    assert not any(result.resumed for result in rig.tune(store, tokens=(4, 8), trials=2).results)


def test_trials_under_other_software_are_not_resumed(rig, store):
    def interrupt(progress):
        if progress.trials >= 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rig.tune(store, progress=interrupt)
    rig.options = {"revision": "two"}
    assert rig.tune(store).results[0].resumed == 0
    rig.options = {}
    assert rig.tune(store).results[0].resumed == 3


@pytest.mark.slow
def test_four_tuners_write_while_the_service_reads(tmp_path):
    db = tmp_path / "shared.db"
    flags = ("tune", "--replay", SWEEPS[0], "--trials", 15, "--db", db, "--json", "--seed")
    with service(db) as url, ExitStack() as stack, httpx.Client(base_url=url, timeout=60) as http:
        tuners = [stack.enter_context(python("moetune", *flags, seed)) for seed in range(4)]
        while any(tuner.poll() is None for tuner in tuners):
            assert http.get("/v1/table").status_code == 200
            time.sleep(0.05)
        assert [tuner.returncode for tuner in tuners] == [0] * 4
        reports = [json.load(tuner.stdout) for tuner in tuners]
        wait_for(lambda: len(http.get("/v1/table").json()["entries"]) == 5)
    with Store(str(db)) as store:
        for report in reports:
            assert store.run(report["run_id"]).finished_at
            assert sum(not trial.final for trial in store.trials(report["run_id"])) == 5 * 15
        for entry in store.table().entries:
            found = [r for report in reports for r in report["results"]]
            fastest = min(r["latency_us"] for r in found if r["tokens"] == entry.key.tokens)
            assert entry.latency_us == fastest


def test_push_uploads_the_run(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MOETUNE_TOKEN", "a-token-for-this-test")
    flags = ("tune", "--replay", SWEEPS[0], "--trials", 3, "--tokens", "16,512", "--push")
    with service(tmp_path / "service.db") as url:
        report = cli.json(*flags, url)
        monkeypatch.setenv("MOETUNE_TOKEN", "another-token-for-it")
        assert "token" in cli.refused(*flags, url).lower()
    assert report["pushed"][0]["added"] == 2
    with Store(str(tmp_path / "service.db")) as theirs, Store() as ours:
        assert set(theirs.table().entries) == set(ours.table().entries)
        assert all_trials(theirs) == ours.trials(report["run_id"])
