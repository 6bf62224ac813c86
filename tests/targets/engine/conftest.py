import pytest

from tests.targets.engine.tables import ENGINES


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Where each engine ships its tables: nowhere, until a test puts some there."""
    for engine in ENGINES:
        (tmp_path / "site" / engine).mkdir(parents=True)
        (tmp_path / "site" / engine / "__init__.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return lambda engine: tmp_path / "site" / engine / ENGINES[engine].package.tables_folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
