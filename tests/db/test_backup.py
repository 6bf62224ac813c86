"""Backups, restores, and a database that goes from under those who have it open."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from moetune.db.backup import back_up, restore
from moetune.db.errors import UnknownSnapshotError, UnusableDatabaseError
from moetune.db.store import Store
from tests.samples import entry, run, trial
from tests.support import _postgres_programs

WRITER = """
import itertools, sys
from moetune.db.store import Store
from tests.samples import entry
with Store(sys.argv[1]) as store:
    for step in itertools.count():
        row = entry(1 + step % 5, 16 << step % 3, 1e6 - 2 * step)
        [store.offer, store.offer, store.withdraw, store.allow][step % 4]([row])
        print(store.snapshot_number(), flush=True)
"""


@pytest.fixture
def live(tmp_path):
    with Store(tmp_path / "live.db") as store:
        store.offer([entry(), entry(512, 32, 50.0)], runs=[run()], trials=[trial()])
        store.rollback([entry().key])
    return store.path


def snapshots(store, latest):
    tables = (store.table(revision=number) for number in range(latest + 1))
    return [(table.entries, table.withdrawn, table.devices) for table in tables]


def test_a_backup_under_load_is_restored_after_a_kill(live, tmp_path, pytestconfig):
    backup, command = tmp_path / "backup.db", [sys.executable, "-c", WRITER, live]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as writer:
        try:
            next(line for line in writer.stdout if int(line) > 20)
            number = back_up(str(live), backup)
            lost = next(int(line) for line in writer.stdout if int(line) > number + 5)
        finally:
            writer.kill()
    assert Path(f"{live}-wal").stat().st_size
    assert not list(tmp_path.glob("backup.db-*"))

    restored = restore(backup, str(live))
    with Store(live) as store, Store(restored.previous) as killed, Store(backup) as copy:
        assert store.snapshot_number() == restored.snapshot == number
        assert killed.snapshot_number() >= lost
        checked = min(number, 60)
        assert snapshots(store, checked) == snapshots(killed, checked)
        assert store.table().entries == killed.table(revision=number).entries
        assert store.former_winners() == copy.former_winners() != []
        assert (store.runs(), store.trials("run-1")) == ([run()], [trial()])
        assert store.offer([entry(512, 32, 40.0), entry(9)]) == ["kept", "added"]
        with pytest.raises(UnknownSnapshotError, match="left it behind"):
            store.table(revision=lost)


@pytest.mark.parametrize("loss", ["deleted", "overwritten"])
def test_a_lost_database_is_restored_beside_its_log(live, tmp_path, loss):
    back_up(str(live), backup := tmp_path / "backup.db")
    with Store(live) as store:
        store.offer(entry(tokens) for tokens in range(1, 99))
        log = Path(f"{live}-wal").read_bytes()
    numbers = set()
    for _ in range(2):
        live.unlink() if loss == "deleted" else live.write_bytes(b"rubbish" * 999)
        Path(f"{live}-wal").write_bytes(log if loss == "deleted" else b"")
        restore(backup, str(live))
        with Store(live) as store:
            assert store.table().entries == (entry(),)
            store.offer([entry(1)])
            numbers.add(store.snapshot_number())
    assert len(numbers) == 2  # or one number would have meant two tables


def test_neither_command_destroys_anything(cli, live, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with closing(sqlite3.connect(foreign := tmp_path / "optuna.db")) as connection:
        connection.execute("CREATE TABLE trials (x)")
    backup = tmp_path / "backup.db"
    for _ in range(2):
        assert cli.json("backup", backup, "--db", live)["snapshot"] == 3
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words, command in [
        ("not an earlier backup", ["backup", live, "--db", backup]),
        ("not an earlier backup", ["backup", live, "--db", live]),
        ("not an earlier backup", ["backup", notes, "--db", live]),
        ("not an earlier backup", ["backup", foreign, "--db", live]),
        ("no database", ["backup", backup, "--db", tmp_path / "absent.db"]),
        ("no database", ["restore", tmp_path / "absent.db", "--db", live]),
        ("damaged", ["restore", notes, "--db", live]),
        ("the backup itself", ["restore", backup, "--db", backup]),
        ("another program", ["restore", backup, "--db", foreign]),
        ("either", ["restore", "--db", live]),
        ("pg_dump", ["backup", backup, "--db", "postgresql://user@/name"]),
    ]:
        assert words in cli.refused(*command), command
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_merged_copy_never_gives_another_table_for_a_number(cli, live, tmp_path):
    cli.json("merge", live, "--db", tmp_path / "merged.db")
    with Store(tmp_path / "merged.db") as store:
        for number in (1, 2, 3):
            store.offer([entry(number)])
            with pytest.raises(UnknownSnapshotError):
                store.table(revision=number)


def test_the_documented_way_for_postgresql(cli, postgres_url, tmp_path):
    dump, programs = tmp_path / "backup.dump", _postgres_programs()
    with Store(postgres_url) as store:
        store.offer([entry()])
        subprocess.run([programs / "pg_dump", "-Fc", "--file", dump, postgres_url], check=True)
        store.offer([entry(1)])
    flags = ["--clean", "--if-exists", "--single-transaction", "--dbname", postgres_url]
    subprocess.run([programs / "pg_restore", *flags, dump], check=True)
    assert cli.json("restore", "--renumber", "--db", postgres_url)["snapshot"] == 1
    with Store(postgres_url) as store:
        assert store.offer([entry(), entry(2)]) == ["unchanged", "added"]
        with pytest.raises(UnknownSnapshotError):
            store.check_snapshot(2)


def test_renumbering_skips_the_numbers_that_a_restore_may_have_lost(cli, location):
    with Store(location) as store:
        store.offer([entry()])
        identity = store.identity()
        assert cli.json("restore", "--renumber", "--db", location)["snapshot"] == 1
        store.offer([entry(1)])
        assert (store.table(revision=1).entries, store.identity() != identity) == ((entry(),), True)
        with pytest.raises(UnknownSnapshotError):
            store.check_snapshot(2)


@pytest.mark.parametrize("how", ["deleted", "made anew", "moved over", "copied over"])
def test_an_open_store_refuses_once_its_file_is_not_there(live, tmp_path, how):
    with Store(tmp_path / "other.db") as other:
        other.offer([entry(7)])
    with Store(live) as store:
        store.offer([entry(1)])
        if how == "moved over":
            other.path.replace(live)
        elif how == "copied over":
            subprocess.run(["cp", other.path, live], check=True)
        else:
            for path in tmp_path.glob("live.db*"):
                path.unlink()
            if how == "made anew":
                shutil.copy(other.path, live)
        for attempt in (store.snapshot_number, lambda: store.offer([entry(2)])):
            with pytest.raises(UnusableDatabaseError, match="while in use"):
                attempt()
    if how in ("made anew", "moved over"):
        with Store(live) as new:
            assert new.table().entries == (entry(7),)
    assert live.exists() == (how != "deleted")


# A limit on the size of files fails each write as a full disk does, and needs no rights.
NO_ROOM = """
import resource, signal, sys
from moetune.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
main(["export", "--out", "-", "--db", sys.argv[1]])
"""


def test_a_disk_without_room_can_still_be_read(cli, live):
    done = subprocess.run(
        [sys.executable, "-B", "-c", NO_ROOM, live], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (cli("export", "--out", "-", "--db", live).out, "")
