from contextlib import closing

import pytest

from moetune.db.store import Store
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
