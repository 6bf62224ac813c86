"""Faults and ties on a real GPU."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from moetune.spec import Config, Status
from moetune.tuner.workers.messages import Limits
from tests.tuner.rig import Rig

pytestmark = pytest.mark.gpu


def rules(*faults):
    return SimpleNamespace(
        default_config=lambda *_: Config({"fault": 0}),
        search_space=lambda *_: {"config": [Config({"fault": fault}) for fault in faults]},
    )


@pytest.fixture(scope="module")
def gpu_rig():
    with closing(Rig("tests.tuner.faulty_target", "moetune.tuner.workers.cuda")) as rig:
        yield rig


def test_each_real_fault_costs_one_trial(gpu_rig, store):
    gpu_rig.rules = rules(*range(6))
    report = gpu_rig.tune(store, Limits(launch_s=2.0))
    statuses = {t.config["fault"]: t.status for t in store.trials(report.run.id) if not t.final}
    faults = {2: Status.CRASH, 3: Status.TIMEOUT, 4: Status.WRONG_OUTPUT}
    assert statuses == dict.fromkeys((0, 1, 5), Status.OK) | faults
    assert (report.costs.cache_misses, report.missing) == (0, {})
    assert report.costs.restarts in (3, 4)  # a crash in a used worker is tried once more


def test_the_same_kernel_under_another_name_is_a_tie(gpu_rig, store):
    gpu_rig.rules = rules(0, 1, 5)
    report = gpu_rig.tune(store, tokens=(1, 2, 4, 8))
    assert [result.verdict for result in report.results] == ["tie"] * 4
