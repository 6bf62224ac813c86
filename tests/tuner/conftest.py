from contextlib import closing

import pytest

from moetune.db.store import Store
from moetune.tuner import live, tune
from tests.tuner.common import interpreted
from tests.tuner.rig import Rig


@pytest.fixture(scope="session")
def shared_rig():
    with closing(Rig()) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.options = {}
    return shared_rig


@pytest.fixture
def store(tmp_path):
    with Store(str(tmp_path / "tuner.db")) as opened:
        yield opened


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(live, "only_gpu", lambda *_: {})
    monkeypatch.setattr(tune, "start_zygote", lambda _: interpreted())
