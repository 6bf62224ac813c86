"""The driver and its real worker processes, on the fake GPU."""

import json
import time
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import pytest

from moetune.errors import InputError
from moetune.files.text import MIB
from moetune.formats.sweep import read_sweep
from moetune.spec import DEFAULT_TOKENS, Config, Origin, Status
from moetune.tuner.revalidate import Revalidator
from moetune.tuner.workers.messages import Limits
from moetune.tuner.workers.processes import only_gpu
from tests.tuner.common import BEST, DEFAULT, resident_bytes, true_us
from tests.tuner.rig import Rig


def launches(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_finds_and_stores_the_best_config(rig, store):
    report = rig.tune(store, tokens=(1, 4, 64))
    assert [r.entry.key.tokens for r in report.results] == [1, 4, 64]
    for result in report.results:
        entry, tokens = result.entry, result.entry.key.tokens
        assert (entry.config, entry.origin, result.verdict) == (BEST, Origin.MEASURED, "faster")
        assert entry.latency_us == pytest.approx(true_us(BEST, tokens))
        assert entry.default_us == entry.incumbent_us == pytest.approx(true_us(DEFAULT, tokens))
        assert 0 < entry.floor_us < entry.latency_us
        assert store.best(entry.key) == entry
    assert store.run(report.run.id).finished_at is not None
    assert (report.missing, report.warnings, report.costs.restarts) == ({}, [], 0)


def test_tuning_again_is_a_tie_despite_jitter(rig, store):
    rig.options = {"jitter": 0.01}
    rig.tune(store, tokens=(1, 4, 64))
    for result in rig.tune(store, tokens=(1, 4, 64), seed=1).results:
        assert (result.verdict, result.entry.config) == ("tie", BEST)
        assert all(old.config == BEST for old in store.history(result.entry.key))


def test_drift_is_taken_out_of_trials_and_reported(rig, store):
    rig.options = {"drift": 0.004}
    report = rig.tune(store)
    trials = [t for t in store.trials(report.run.id) if not t.final]
    assert len(trials) > 8
    for trial in trials:
        assert trial.latency_us == pytest.approx(true_us(trial.config, 4), rel=0.025)
    assert report.entries[0].config == BEST
    assert any("throttling" in text for text in report.warnings)


@pytest.mark.parametrize("cap", [1, 2, 5])
def test_trials_caps_distinct_configs(rig, store, tmp_path, cap):
    rig.options = {"log": str(log := tmp_path / "log")}
    report = rig.tune(store, trials=cap)
    launched = {json.dumps(launch["config"], sort_keys=True) for launch in launches(log)}
    assert report.results[0].trials == len(launched) == cap
    assert len({json.dumps(launch["ids"]) for launch in launches(log)}) == 1


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("wrong", Status.WRONG_OUTPUT),
        ("writes_nothing", Status.WRONG_OUTPUT),
        ("scribble", Status.WRONG_OUTPUT),
        ("illegal_access", Status.CRASH),
        ("abort", Status.CRASH),
        ("hang", Status.TIMEOUT),
        ("out_of_memory", Status.OUT_OF_MEMORY),
        ("too_fast", Status.BELOW_FLOOR),
        ("refusal", Status.CRASH),
    ],
)
def test_a_fault_costs_its_own_trial_only(rig, store, tmp_path, fault, status):
    rig.options = {"faults": {"128": fault}, "log": str(log := tmp_path / "log")}
    report = rig.tune(store, Limits(launch_s=1.5))
    trials = store.trials(report.run.id)
    failed = [t for t in trials if t.status != Status.OK]
    assert failed == [t for t in trials if t.config["up_size"] == 128]
    assert {t.status for t in failed} == {status}
    assert len({t.config for t in failed}) == len(failed) == report.results[0].statuses[status]
    assert report.entries[0].config == BEST
    if fault not in ("too_fast", "refusal"):
        for launch, following in pairwise(launches(log)):
            assert launch["config"]["up_size"] != 128 or following["pid"] != launch["pid"]


def test_a_crashing_config_is_not_tried_at_other_token_counts(rig, store):
    rig.options = {"faults": {"128": "abort"}}
    report = rig.tune(store, tokens=(2, 4, 8))
    assert len({t.config for t in report.failures}) == len(report.failures) > 0


def test_damage_by_an_earlier_config_is_not_blamed_on_the_next(rig, store):
    rig.options = {"faults": {"256": "time_bomb"}}
    report = rig.tune(store)
    assert {t.config["up_size"] for t in report.failures} <= {256}
    assert report.entries[0].default_us is not None
    assert report.costs.restarts > 0
    assert report.entries[0].config == BEST


def test_a_config_that_is_wrong_only_in_a_graph_cannot_win(rig, store):
    rig.options = {"faults": {"64": "race"}}
    report = rig.tune(store)
    assert report.entries[0].config["up_size"] != 64
    assert {(t.status, t.final) for t in report.failures} == {(Status.WRONG_OUTPUT, True)}


def test_a_default_that_cannot_run_is_replaced(rig, store):
    rig.options = {"faults": {"16": "illegal_access"}}
    report = rig.tune(store)
    (result,) = report.results
    assert (result.verdict, result.entry.config, result.entry.default_us) == ("new", BEST, None)
    assert "the default config failed" in report.warnings[0]


def test_nothing_is_stored_if_nothing_is_right(rig, store):
    rig.options = {"faults": dict.fromkeys(("16", "32", "64", "128", "256"), "wrong")}
    report = rig.tune(store, trials=3)
    assert "wrong_output" in report.missing[4]
    assert not store.table().entries


def test_budget_is_kept(rig, store):
    rig.options = {"pause_s": 0.1}
    start = time.monotonic()
    report = rig.tune(store, tokens=(1, 2, 4, 8), budget_s=4.0, trials=None)
    assert report.costs.search_s < 3.5
    # Finals that start late have two contenders, each of which pauses.
    assert time.monotonic() - start < 4.4 + 4 * 2 * 0.1
    assert (len(report.results), report.missing) == (4, {})
    assert store.run(report.run.id).finished_at is not None


@pytest.mark.parametrize("budget_s", [0.001, 1.0])
def test_every_token_count_gets_a_checked_result_however_short_the_budget(
    rig, store, tmp_path, budget_s
):
    rig.options = {"pause_s": 0.05, "log": str(log := tmp_path / "log")}
    report = rig.tune(store, tokens=DEFAULT_TOKENS[:12], budget_s=budget_s, trials=None)
    assert [entry.key.tokens for entry in report.entries] == list(DEFAULT_TOKENS[:12])
    checked = [(launch["tokens"], launch["config"]) for launch in launches(log)]
    for entry in report.entries:
        assert store.best(entry.key) == entry
        assert entry.latency_us == pytest.approx(true_us(entry.config, entry.key.tokens))
        assert checked.count((entry.key.tokens, entry.config)) >= 2  # its trial and its finals
    assert "raise --budget" in report.warnings[-1]


def test_a_run_with_no_time_keeps_the_stored_winner(rig, store):
    rig.tune(store)
    (result,) = rig.tune(store, budget_s=0.001, trials=None).results
    assert (result.verdict, result.entry.config, result.trials) == ("tie", BEST, 2)


@pytest.mark.parametrize("fault", ["wrong", "race"])
def test_a_run_with_no_time_replaces_a_default_that_fails(rig, store, fault):
    rig.options = {"faults": {"16": fault}}
    (entry,) = rig.tune(store, budget_s=0.001, trials=None).entries
    assert entry.config["up_size"] != 16
    assert store.best(entry.key) == entry


def test_a_run_with_no_time_gives_up_if_nothing_is_right(rig, store):
    rig.options = {"faults": dict.fromkeys(("16", "32", "64", "128", "256"), "wrong")}
    report = rig.tune(store, budget_s=0.001, trials=None)
    assert "wrong_output" in report.missing[4]
    assert 1 < len(report.failures) < 10
    assert not store.table().entries


def test_finals_are_cut_short_only_with_the_early_stop(rig, store, tmp_path):
    samples = []
    for early_stop in (True, False):
        rig.options = {"timer_log": str(log := tmp_path / f"{early_stop}.log")}
        assert rig.tune(store, trials=1, early_stop=early_stop).entries
        samples.append(sum(map(int, log.read_text().split())))
    assert samples[1] - samples[0] == 60 - 15


def test_workers_are_recycled(rig, store, tmp_path):
    rig.options = {"log": str(log := tmp_path / "log")}
    report = rig.tune(store, Limits(jobs=4))
    assert len({launch["pid"] for launch in launches(log)}) > 3
    assert (report.entries[0].config, report.failures) == (BEST, [])


@pytest.mark.slow
def test_memory_stays_bounded_over_two_thousand_leaking_trials(rig, store, tmp_path, monkeypatch):
    sizes = range(16, 41)
    space = {"both": [Config({"up_size": a, "down_size": b}) for a in sizes for b in sizes]}
    monkeypatch.setattr(rig.rules, "search_space", lambda *_: space)
    rig.options = {"leak_bytes": MIB // 2, "log": str(log := tmp_path / "log")}
    own = []

    def watch(progress):
        if progress.trials >= 200:
            own.append(resident_bytes())

    report = rig.tune(store, Limits(jobs=200), watch, tokens=range(1, 21), trials=100)
    assert (sum(result.trials for result in report.results), report.failures) == (2000, [])
    workers = [launch["resident_bytes"] for launch in launches(log)]
    assert 20 * MIB < max(workers) - min(workers) < 150 * MIB  # of the 1,000 MiB that leak
    assert max(own) - own[0] < 100 * MIB


def test_token_counts_are_spread_over_remapped_gpus(rig, store, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-abc")
    rig.options = {"log": str(log := tmp_path / "log")}
    report = rig.tune(store, tokens=(1, 2, 4), gpus=None)
    used = {(launch["tokens"], launch["gpu"]) for launch in launches(log)}
    assert used == {(1, "5"), (2, "GPU-abc"), (4, "5")}
    assert [entry.config for entry in report.entries] == [BEST] * 3
    with pytest.raises(InputError, match="no GPU 2"):
        rig.tune(store, gpus=(0, 2))


def test_padding_ids_are_refused_for_a_target_that_cannot_take_them(
    rig, store, tmp_path, monkeypatch
):
    (ids := tmp_path / "ids.csv").write_text("0,1\n2,-1\n")
    assert rig.tune(store, routing=str(ids), trials=1).entries
    monkeypatch.setattr(rig.rules, "takes_padding_ids", False, raising=False)
    with pytest.raises(InputError, match="ids of -1"):
        rig.tune(store, routing=str(ids))


def test_rocm_device_lists_are_narrowed_under_both_names():
    narrowed = only_gpu(1, {"HIP_VISIBLE_DEVICES": "4, 6"})
    assert narrowed == {"HIP_VISIBLE_DEVICES": "6", "CUDA_VISIBLE_DEVICES": "6"}
    assert only_gpu(3, {"ROCR_VISIBLE_DEVICES": "1,2,5,7"}) == {"CUDA_VISIBLE_DEVICES": "3"}


@pytest.mark.slow
def test_a_target_that_starts_the_gpu_gets_workers_that_are_not_forked(store, monkeypatch):
    monkeypatch.setenv("FAKE_GPU", '{"started": true}')
    with closing(Rig()) as rig:
        rig.options = {"warnings": ["the GPU is shared"]}
        report = rig.tune(store)
    assert report.entries[0].config == BEST
    assert "shared" in report.warnings[0]
    assert "slow to start" in report.warnings[1]


def test_a_replayed_row_is_no_incumbent(rig, store):
    entry = rig.tune(store, trials=1).entries[0]
    store.save_best(replace(entry, config=BEST, origin=Origin.REPLAYED, latency_us=1.0))
    assert rig.tune(store, trials=1).entries[0].config == DEFAULT
    assert store.best(entry.key).origin == Origin.MEASURED


def test_revalidate_retimes_only_stale_finalists(rig, store, monkeypatch):
    first = rig.tune(store, tokens=(1, 4), routing="zipf:1.5")
    other = replace(first.entries[0], key=first.entries[0].key._replace(device="Other GPU"))
    store.save_best(other)
    monkeypatch.setattr(rig.zygote, "close", lambda: None)

    def revalidate():
        with rig.patched_rules():
            return Revalidator(store, start=lambda _: rig.zygote).on_gpu(store.table().entries)

    outcome = revalidate()
    assert (outcome.fresh, outcome.reports, [e for e, _ in outcome.skipped]) == (2, [], [other])
    rig.options = {"revision": "two", "faults": {"64": "wrong"}}
    (report,) = revalidate().reports
    finalists = {t.config for t in store.trials(first.run.id) if t.final}
    assert {t.config for t in store.trials(report.run.id)} <= finalists
    for old in first.entries:
        new = store.best(old.key)
        assert new.toolchain.kernel_revision == "two"
        assert new.config["up_size"] != 64
    assert revalidate().fresh == 2


def test_a_run_can_be_written_as_a_sweep_and_replayed(rig, store, cli, tmp_path):
    rig.options = {"faults": {"128": "wrong"}}
    report = rig.tune(store, tokens=(1, 4))
    path = tmp_path / "run.csv.gz"
    cli.json("sweep", "--out", path, "--db", tmp_path / "tuner.db")
    sweep = read_sweep(path)
    assert sweep.shape == report.run.shape
    assert [len(sweep.measurements[t]) for t in (1, 4)] == [r.trials for r in report.results]
    replayed = cli.json("tune", "--replay", path)["results"]
    assert [result["config"] for result in replayed] == [BEST, BEST]
