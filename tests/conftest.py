"""What every test shares: no real user data, the interpreter without a GPU, and real databases."""

import os
import subprocess
import sys
import uuid
from functools import cache

import pytest

from moetune.spec.settings import has_gpu_driver
from tests.support import Cli, postgres_server


@cache
def has_gpu():
    # Asked in a child, so that this process neither imports torch nor starts CUDA for it.
    if not has_gpu_driver():
        return False
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


# Triton reads this when a kernel is defined, so it is set before any test module is imported.
if not has_gpu():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _isolate(patch, folder):
    for name in [name for name in os.environ if name.startswith("MOETUNE_")]:
        patch.delenv(name)
    patch.setenv("MOETUNE_DB", str(folder / "moetune.db"))
    patch.setenv("MOETUNE_CACHE_DIR", str(folder / "cache"))
    patch.setenv("XDG_DATA_HOME", str(folder / "data"))


@pytest.fixture(scope="session", autouse=True)
def _isolated_session(tmp_path_factory):
    """Covers fixtures that outlive one test."""
    with pytest.MonkeyPatch.context() as patch:
        _isolate(patch, tmp_path_factory.mktemp("user"))
        yield


@pytest.fixture(autouse=True)
def _isolated_test(tmp_path_factory, monkeypatch):
    _isolate(monkeypatch, tmp_path_factory.getbasetemp() / f"user-{uuid.uuid4().hex}")


@pytest.fixture
def cli(capsys):
    """Runs `moetune ...` in this process: `cli("list")`, or `cli.json("list")` for the document."""
    return Cli(capsys)


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database on a real server that the tests started."""
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new store goes, on each backend."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "store.db")
