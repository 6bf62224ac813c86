"""Locations that cannot be used, damaged files, and a full disk."""

import errno
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import Engine, event

from moetune.db.store import Store
from moetune.errors import InputError, MoetuneError
from moetune.files.text import write_atomic
from moetune.spec import settings
from tests.samples import FLAGS, H100, entry


@pytest.fixture
def path(tmp_path):
    with Store(tmp_path / "store.db") as store:
        store.offer(entry(tokens) for tokens in range(1, 200))
    return store.path


def test_the_location_is_the_flag_then_the_variable_then_the_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MOETUNE_DB", "variable.db")
    assert settings.database_location("flag.db") == "flag.db"
    assert settings.database_location() == "variable.db"
    monkeypatch.setenv("MOETUNE_DB", "")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert settings.database_location() == str(tmp_path / "moetune" / "moetune.db")


@pytest.mark.parametrize("prefix", ["", "sqlite:///"])
def test_a_new_database_is_in_wal_mode_with_foreign_keys(tmp_path, prefix):
    path = tmp_path / "new folder" / ("a.db" if prefix else "100% #?é.db")
    with Store(f"{prefix}{path}") as store, store.read() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert connection.exec_driver_sql("PRAGMA foreign_keys").scalar() == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"x",
        lambda data: b"not a database\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-8192] + b"\xff" * 8192,
    ],
    ids=["one byte", "text", "cut short", "overwritten"],
)
def test_a_damaged_file_is_refused_untouched(path, damage):
    path.write_bytes(data := damage(path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        Store(path)
    assert path.read_bytes() == data
    assert list(path.parent.iterdir()) == [path]


def test_another_programs_database_is_refused_untouched(tmp_path):
    path = tmp_path / "optuna.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("CREATE TABLE trials (x); CREATE TABLE alembic_version (x);")
    data = path.read_bytes()
    with pytest.raises(InputError, match="not a moetune database"):
        Store(path)
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "location", ["{folder}", "{path}/below.db", "{folder}/" + "x" * 300, "mysql://", "://"]
)
def test_an_unusable_location_is_refused(path, location):
    with pytest.raises(InputError):
        Store(location.format(folder=path.parent, path=path))


def test_a_password_is_never_shown(postgres):
    with pytest.raises(InputError, match="does not exist") as refusal:
        Store(f"postgresql://moetune:secret@/absent?host={postgres.folder}&password=secret")
    assert "secret" not in str(refusal.value)


def test_a_full_disk_leaves_the_database_whole(path):
    def no_more_pages(connection, _):
        connection.execute("PRAGMA max_page_count = 1")

    event.listen(Engine, "connect", no_more_pages)
    try:
        with Store(path) as store, pytest.raises(MoetuneError, match="disk is full") as failure:
            store.offer(entry(tokens, 32, 1.0) for tokens in range(1, 400))
    finally:
        event.remove(Engine, "connect", no_more_pages)
    assert not isinstance(failure.value, InputError)
    with Store(path) as store:
        assert store.table().entries == tuple(entry(tokens) for tokens in range(1, 200))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def pieces():
        yield "new"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomic(path := tmp_path / "table.json", "old")
    with pytest.raises(MoetuneError, match="No space left"):
        write_atomic(path, pieces())
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_lookup_loads_nothing_heavy(path):
    code = """
import sys
from moetune.cli import main
try:
    main()
finally:
    assert not {"torch", "triton", "alembic", "optuna", "fastapi", "numpy"} & set(sys.modules)
"""
    query = ["--experts=8", "--hidden=64", "--ffn=64", "--tokens=1", "--device=nvidia_h200"]
    subprocess.run([sys.executable, "-c", code, "lookup", *query, "--db", path], check=True)


@pytest.mark.parametrize(
    "edit",
    [
        "results SET config = '{'",
        "results SET config = CAST(x'ff' AS TEXT)",
        "results SET tokens = 'many'",
        "results SET latency_us = 'fast'",
        "results SET latency_us = 9e999",
        "results SET toolchain = '{\"triton\": 3}'",
        "results SET source = '[1]'",
        "results SET target = 'a' || char(7)",
    ],
)
def test_every_command_refuses_a_damaged_row(cli, path, tmp_path, edit):
    cli.json("export", "--out", table := tmp_path / "table.json", "--db", path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE {edit}")
    data = path.read_bytes()
    for command in (
        ["lookup", *FLAGS, "--tokens", 1, "--device", H100.name],
        ["list"],
        ["export", "--out", "-"],
        ["import", table],
        ["rollback", "--all"],
    ):
        assert f"{path} is damaged" in cli.refused(*command, "--db", path, "--json")
    assert f"{path} is damaged" in cli.refused("merge", path)
    assert path.read_bytes() == data


@pytest.mark.parametrize("location", ["", " ", ":memory:", "sqlite:///:memory:"])
def test_a_location_that_names_no_file_is_refused(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="needs a file name"):
        Store(location)
    assert not list(tmp_path.iterdir())


def test_a_file_name_need_not_be_utf_8(tmp_path):
    with Store(tmp_path / os.fsdecode(b"caf\xe9.db")) as store:
        store.offer([entry()])
        assert store.table().entries == (entry(),)


def test_a_reader_that_cannot_write_the_folder_sees_later_writes(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # root may write anywhere
        reader = Store(path)
    with reader:
        assert reader.best(entry().key) is None
        with Store(path) as owner:
            owner.offer([entry()])
        assert reader.best(entry().key) == entry()
