"""The native target, through the real workers, in Triton's interpreter."""

from dataclasses import replace

import pytest

from moetune.spec import Shape, Status
from moetune.targets import get_target
from moetune.tuner.tune import TuneRequest, tune

pytestmark = pytest.mark.usefixtures("on_host")

NATIVE = get_target("native")
SHAPE = Shape(2, 1, 32, 32, "fp16")
REQUEST = TuneRequest(SHAPE, (5,), trials=3)


def test_native_configs_pass_the_output_check_and_are_stored_in_brief(store):
    report = tune(REQUEST, store)
    assert (report.failures, report.results[0].statuses) == ([], {Status.OK: 3})
    assert report.results[0].verdict == "tie"
    [entry] = store.table().entries
    assert entry.config == entry.incumbent == NATIVE.brief(SHAPE, entry.config)
    assert "up_overlap" not in entry.config
    assert entry.toolchain.kernel_revision == NATIVE.revision(SHAPE, entry.config)


def test_a_row_with_every_field_is_the_incumbent_and_a_tie_leaves_it_alone(store):
    first = tune(REQUEST, store)
    [entry] = first.entries
    finalists = {trial.config for trial in store.trials(first.run.id) if trial.final}
    other = next(config for config in finalists if NATIVE.brief(SHAPE, config) != entry.config)
    assert "up_overlap" in other
    store.save_best(replace(entry, config=other))
    before = store.best(entry.key).config
    second = tune(REQUEST, store)
    [result] = second.results
    assert (result.verdict, result.stored, second.warnings) == ("tie", True, [])
    assert store.best(entry.key).config == result.entry.incumbent == before
    assert {trial.config for trial in store.trials(second.run.id)} == finalists


def test_a_native_run_is_written_as_a_sweep_and_replayed(cli, tmp_path):
    flags = "--shape", "2,1,32,32,fp16", "--tokens", 5, "--trials", 2
    [measured] = cli.json("tune", *flags)["results"]
    cli.json("sweep", "--out", path := tmp_path / "run.csv")
    [replayed] = cli.json("tune", "--replay", path, "--db", tmp_path / "other.db")["results"]
    assert (replayed["config"], replayed["trials"]) == (measured["config"], 2)
