from contextlib import closing

import pytest

from moetune.db.store import Store
from moetune.targets import get_target
from tests.tuner.common import SharedZygotes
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


@pytest.fixture(scope="session")
def zygotes():
    with closing(SharedZygotes()) as shared:
        yield shared


@pytest.fixture
def on_host(monkeypatch, zygotes):
    """Commands measure real kernels in Triton's interpreter. Gives their `start_zygote`."""

    def start(name):
        return zygotes.lend(get_target(name).binding)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("moetune.tuner.workers.measurer_pool.only_gpu", lambda *_: {})
    monkeypatch.setattr("moetune.tuner.tune.start_zygote", start)
    yield start
    zygotes.end_workers()
