"""The early stop: on recorded sweeps, and in whole runs on the fake GPU."""

import json
from dataclasses import replace

import pytest

from moetune.formats.sweep import read_sweep, write_sweep
from moetune.spec import Config
from moetune.tuner.request import TuneRequest
from moetune.tuner.search import Search
from moetune.tuner.stopping import StopRule
from moetune.tuner.tune import tune
from tests.tuner.common import BEST, DEFAULT, RULES, SHAPE, SWEEPS, FakeTarget, true_us
from tests.tuner.fake_gpu import DEVICE

WIDE_SPACE = {name: [Config({name: size}) for size in range(16, 272, 8)] for name in BEST}


@pytest.fixture
def wide_rig(rig, monkeypatch):
    """With a model that claims to know the fake kernels about as well as it knows a GEMM."""
    monkeypatch.setattr("moetune.tuner.search.part._ERROR_WITHOUT_MODEL", 0.02)
    monkeypatch.setattr(rig.rules, "search_space", lambda *_: WIDE_SPACE)
    return rig


@pytest.fixture(scope="module")
def small_sweep(tmp_path_factory):
    whole = read_sweep(SWEEPS[0])
    rows = {c: m for c, m in whole.measurements[16].items() if m.latency_us}
    sweep = replace(whole, measurements={16: dict(list(rows.items())[::12])})
    write_sweep(sweep, path := tmp_path_factory.mktemp("sweeps") / "small.csv")
    return path


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.name)
def test_a_sweep_settles_near_its_optimum_with_most_of_it_untried(store, path):
    sweep = read_sweep(path)
    report = tune(TuneRequest(replay=path, trials=1000, early_stop=True), store)
    assert len(report.results) == 5
    for result in report.results:
        optimum_us = min(sweep.latencies_us(result.entry.key.tokens).values())
        assert result.entry.latency_us <= 1.01 * optimum_us
        assert result.ending == "settled"
        assert 20 < result.trials < 300


def test_a_run_ends_by_itself_with_the_winners_of_a_full_one(wide_rig, store):
    request = {"tokens": (1, 2, 4, 8), "budget_s": 600, "trials": None}
    early = wide_rig.tune(store, **request)
    full = wide_rig.tune(store, **request, early_stop=False)
    assert (early.ending, full.ending) == ("settled", "exhausted")
    assert (early.run.settings["early_stop"], full.run.settings["early_stop"]) == (True, False)
    assert len(early.results) == 4
    for short, long in zip(early.results, full.results, strict=True):
        assert short.entry.latency_us == pytest.approx(true_us(BEST, short.entry.key.tokens))
        assert long.verdict == "tie"
        assert short.trials < long.trials


def test_a_settled_run_checks_its_finalists_again(wide_rig, store):
    wide_rig.options = {"faults": {str(size): "race" for size in range(64, 128, 16)}}
    report = wide_rig.tune(store, tokens=(1, 2, 4, 8), budget_s=600, trials=None)
    assert (report.ending, report.missing) == ("settled", {})
    assert any(trial.final for trial in report.failures)
    faulty = wide_rig.options["faults"]
    assert all(str(entry.config["up_size"]) not in faulty for entry in report.entries)


def test_the_budget_still_ends_a_search_that_has_not_settled(wide_rig, store):
    wide_rig.options = {"pause_s": 0.1}
    assert wide_rig.tune(store, budget_s=1.5, trials=None).ending == "budget"


def test_gains_that_keep_coming_keep_a_search_open():
    target = FakeTarget(RULES, lambda *_: "one")
    rule = StopRule(Search(target, DEVICE, SHAPE, 4, DEFAULT, WIDE_SPACE))
    for step in range(100):
        rule.note(100 * 0.998**step)  # no single step is beyond the noise
        assert not rule.is_quiet
    for _ in range(25):
        rule.note(90)
    assert rule.is_quiet


@pytest.mark.parametrize(
    ("flags", "ended"),
    [
        ((), "trials"),
        (("--trials", 90), "trials"),
        (("--budget", "10m"), "exhausted"),
        (("--early-stop",), "settled"),
        (("--early-stop", "--trials", 5), "trials"),
        (("--no-early-stop", "--budget", "10m"), "exhausted"),
        (("--early-stop", "--sampler", "grid"), "exhausted"),
    ],
)
def test_the_report_says_why_the_search_ended(cli, small_sweep, flags, ended):
    report = cli.json("tune", "--replay", small_sweep, *flags)
    assert report["ended"] == report["results"][0]["ended"] == ended
    assert ("cannot stop early" in json.dumps(report["warnings"])) == ("grid" in flags)


def test_the_table_says_so_too(cli, small_sweep):
    printed = cli("tune", "--replay", small_sweep, "--early-stop").out
    assert "Search ended: no config was likely to win" in printed


@pytest.mark.parametrize(
    ("fields", "stops"),
    [({}, True), ({"budget_s": 5}, True), ({"trials": 5}, False), ({"early_stop": False}, False)],
)
def test_it_is_on_unless_trials_are_counted(fields, stops):
    assert TuneRequest(SHAPE, **fields).stops_early() == stops
