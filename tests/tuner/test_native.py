"""The native target, through the real workers, in Triton's interpreter."""

from contextlib import closing
from unittest import mock

from moetune.spec import Shape, Status
from moetune.targets.native import layer_rules as rules
from tests.tuner.rig import Rig


def test_native_configs_pass_the_output_check_on_poisoned_memory(store, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with (
        closing(Rig("moetune.targets.native.binding", "tests.tuner.host_card", rules)) as rig,
        mock.patch("moetune.tuner.live.only_gpu", lambda *_: {}),
    ):
        report = rig.tune(store, shape=Shape(2, 1, 32, 32, "fp16"), tokens=(5,), trials=3)
    assert (report.failures, report.results[0].statuses) == ([], {Status.OK: 3})
    assert report.results[0].verdict == "tie"
