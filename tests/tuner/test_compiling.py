"""Real Triton compilation in the compile workers, for a GPU that is not there."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from moetune.spec import Config, Status
from moetune.tuner.workers.messages import Limits
from tests.tuner.common import RULES
from tests.tuner.rig import Rig

SPACE = {
    "up": [Config({"up_size": size}) for size in (16, 32, 64, 128, 256)],
    "down": [Config({"down_size": size}) for size in (16, 8192)],
}


@pytest.mark.slow
def test_kernels_are_built_once_and_failures_cost_their_trial(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    rules = SimpleNamespace(**vars(RULES) | {"search_space": lambda *_: SPACE})
    with closing(Rig("tests.tuner.jit_target", "tests.tuner.stub_driver", rules)) as rig:
        report = rig.tune(store, Limits(compile_s=8.0), tokens=(2, 4, 8))
    assert [entry.config for entry in report.entries] == [{"up_size": 64, "down_size": 16}] * 3
    # Five of _up, two of _down and _combine, shared by the token counts.
    assert (report.costs.kernels_compiled, report.costs.cache_misses) == (8, 0)
    assert report.costs.restarts == 0
    expected = {
        32: (Status.COMPILE_ERROR, "Aborted"),
        128: (Status.TIMEOUT, "compiling took"),
        256: (Status.COMPILE_ERROR, "no such tile"),
        8192: (Status.OUT_OF_RESOURCES, "shared memory"),
    }
    seen = set()
    for trial in report.failures:
        causes = [size for size in trial.config.values() if size in expected]
        if len(causes) == 1:
            status, text = expected[causes[0]]
            assert (trial.status, text in trial.detail) == (status, True), trial
        seen.update(causes or [None])
    assert seen == set(expected)
