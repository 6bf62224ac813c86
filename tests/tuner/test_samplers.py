"""Whole runs under each `--sampler`, and Optuna's part in them."""

from dataclasses import replace

import optuna
import pytest

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.sweep import read_sweep, write_sweep
from moetune.spec import Config
from moetune.tuner import session
from moetune.tuner.request import SAMPLERS, TuneRequest
from moetune.tuner.search.priors import SWEEPS_DIR
from moetune.tuner.tune import tune
from tests.tuner.common import BEST, SHAPE, SWEEPS


@pytest.fixture(scope="module")
def small_sweep(tmp_path_factory):
    whole = read_sweep(SWEEPS[0])
    rows = {c: m for c, m in whole.measurements[512].items() if m.latency_us}
    sweep = replace(whole, measurements={512: dict(list(rows.items())[::15])})
    write_sweep(sweep, path := tmp_path_factory.mktemp("sweeps") / "small.csv")
    return path


@pytest.fixture
def searches(monkeypatch):
    """Those of the runs in this test."""
    made, connect = [], session.connect

    def note(new, compile_cost):
        made.extend(new)
        connect(new, compile_cost)

    monkeypatch.setattr(session, "connect", note)
    return made


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_trial_is_asked_of_the_study_and_told_to_it(rig, store, searches, sampler):
    report = rig.tune(store, tokens=(1, 4), sampler=sampler)
    assert [entry.config for entry in report.entries] == [BEST, BEST]
    assert report.run.settings["sampler"] == sampler
    for search in searches:
        trials = [t for t in store.trials(report.run.id) if t.tokens == search.tokens]
        measured = [(t.config, t.latency_us) for t in trials if not t.final]
        ended = search.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
        told = [(search.space.config(search.sampler.point_of(t.params)), t.value) for t in ended]
        assert dict(told) == dict(measured)
        assert len(told) == len(measured) == len(dict(measured))
        assert sum("fixed_params" not in trial.system_attrs for trial in ended) >= 8


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("method", ["ask", "tell"])
def test_no_run_gets_by_without_the_study(store, small_sweep, monkeypatch, sampler, method):
    monkeypatch.setattr(optuna.Study, method, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tune(TuneRequest(replay=small_sweep, trials=3, sampler=sampler), store)
    assert not store.table().entries


def test_grid_runs_to_the_end_of_a_sweep_and_finds_its_optimum(cli, small_sweep):
    latencies_us = read_sweep(small_sweep).latencies_us(512)
    report = cli.json("tune", "--replay", small_sweep, "--sampler", "grid")
    [result] = report["results"]
    assert result["trials"] == len(latencies_us) > 64
    assert (result["latency_us"], report["sampler"]) == (min(latencies_us.values()), "grid")


def test_grid_tries_each_choice_of_each_part_and_then_their_bests_together(rig, store):
    [result] = rig.tune(store, sampler="grid", trials=None).results
    assert (result.trials, result.entry.config) == (1 + 4 + 4 + 1, BEST)


def test_grid_moves_off_a_default_that_is_broken(rig, store):
    rig.options = {"faults": {"16": "refusal"}}
    assert rig.tune(store, sampler="grid").entries[0].config == BEST


def test_a_target_without_tile_features_gets_tpe_and_cannot_have_the_model(rig, store, monkeypatch):
    assert rig.tune(store, trials=1).run.settings["sampler"] == "model"
    monkeypatch.setattr(rig.rules, "tile_features", None, raising=False)
    assert rig.tune(store, trials=1).run.settings["sampler"] == "tpe"
    with rig.patched_rules(), pytest.raises(InputError, match="needs tile features"):
        TuneRequest(SHAPE, sampler="model")


def test_a_run_that_stored_fewer_fields_is_resumed_as_the_same_configs(tmp_path):
    path = sorted(SWEEPS_DIR.glob("native/*-e8-*"))[0]
    sweep = read_sweep(path)
    request = TuneRequest(replay=path, tokens=sweep.tokens[:1], trials=4)
    with Store(str(tmp_path / "new.db")) as new, Store(str(tmp_path / "old.db")) as old:
        first = tune(request, new)
        trials = [
            replace(trial, config=Config({name: trial.config[name] for name in sweep.columns}))
            for trial in new.trials(first.run.id)
        ]
        old.offer([], runs=[replace(first.run, finished_at=None)], trials=trials)
        [result] = tune(request, old).results
    assert (result.resumed, result.trials) == (4, 4)
    assert result.entry.config == first.entries[0].config
