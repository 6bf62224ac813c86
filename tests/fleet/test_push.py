import pytest

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.fleet.push import check_push, push_run
from moetune.tuner.tune import TuneRequest, tune
from tests.api.services import (
    SWEEP,
    TOKEN,
    key,
)


def test_a_pushed_run_arrives_whole(url, store, tmp_path):
    with Store(tmp_path / "local.db") as local:
        run = tune(TuneRequest(replay=SWEEP, trials=6), local).run
        assert push_run(url, TOKEN, local, run.id)["added"] == 5
        assert push_run(url, TOKEN, local, run.id)["unchanged"] == 5
        assert store.table().entries == local.table().entries
        assert (store.runs(), store.trials(run.id)) == (local.runs(), local.trials(run.id))


def test_a_push_that_cannot_work_is_known_beforehand(url, store):
    check_push(url, TOKEN)
    for address, token, words in [
        (url, "wrong", "401"),
        (url, None, "MOETUNE_TOKEN"),
        (url, "two\nlines", "one line"),
        (f"{url}/elsewhere", TOKEN, "404"),
        ("no-scheme:8000", TOKEN, "must be like http"),
    ]:
        with pytest.raises(InputError, match=words):
            check_push(address, token)
    assert store.snapshot_number() == 0


def test_tune_pushes(url, store, cli, monkeypatch):
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    tuned = cli.json("tune", "--replay", SWEEP, "--tokens", 16, "--trials", 4, "--push", url)
    assert store.best(key(16)).config == tuned["results"][0]["config"]
