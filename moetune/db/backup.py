"""Exact copies of an SQLite database, made and put back through SQLite's backup API.

That API reads one state of a database in use, and writes under its locks and through its log, so
neither a running service nor a log left by a killed one can spoil the result.
"""

import os
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sqlalchemy.exc import DBAPIError

from moetune.db import snapshots
from moetune.db.backends import parse_location
from moetune.db.database import Database
from moetune.db.errors import explain
from moetune.db.sqlite_file import SqliteFile
from moetune.errors import InputError, MoetuneError
from moetune.spec import settings

_COMPANIONS = ("-wal", "-shm", "-journal")


class Restored(NamedTuple):
    database: Path
    snapshot: int
    previous: Path | None  # where what was there before is kept


def back_up(location: str | None, out: Path) -> int:
    """Write the database to one file, and return its latest snapshot number.

    An older schema is copied as it is, so that the release which wrote it can use the backup.
    """
    source = _sqlite_file(location, "pg_dump --format=custom")
    with _existing(location):
        _check_replaceable(out, source.path)
    with _draft(out) as draft:
        _copy(source, draft)
        with _existing(str(draft)) as copy:
            with copy.read() as connection:
                number = snapshots.snapshot_number(connection)
            if not copy.is_older_schema:  # the backup too may be served, or copied back by hand
                with copy.write() as connection:
                    snapshots.begin_era(connection, restored=False)
        _put_in_place(draft, out.resolve(), like=source.path)
    return number


def restore(backup: Path, location: str | None) -> Restored:
    """Make the database what the backup holds. A service that is running on it follows."""
    target = _sqlite_file(location, "pg_restore, and then run `moetune restore --renumber`")
    path = target.path.resolve()
    _existing(str(backup)).close()
    if path.exists() and (not path.is_file() or path.samefile(backup)):
        raise InputError(f"{path} is the backup itself, or not a file: give the database in --db")
    with _draft(path) as draft:
        _copy(SqliteFile(backup, {}), draft, name=str(backup))
        previous = _free_name(path) if path.exists() else None
        is_sound = previous is not None and _keep_copy(target, previous)
        with Database(draft) as copy, copy.write() as connection:
            above = _next_snapshot(previous) if previous and is_sound else 0
            snapshots.begin_era(connection, restored=True, above=above)
            number = snapshots.snapshot_number(connection)
        if is_sound:
            with _explained(str(path)), closing(target.connect()) as into:
                with closing(sqlite3.connect(draft)) as source:
                    source.backup(into, progress=_give_up_if_locked)
                into.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        else:
            _move_aside(path, previous)
            _put_in_place(draft, path, like=previous)
    return Restored(path, number, previous)


def _sqlite_file(location: str | None, postgres_way: str) -> SqliteFile:
    name, path, options = parse_location(settings.database_location(location))
    if path is None:
        raise InputError(f"{name} is a PostgreSQL database: use {postgres_way}")
    return SqliteFile(path, options)


def _existing(location: str | None) -> Database:
    database = Database(location, create=False, upgrade=False)
    if not database.exists:
        database.close()
        raise InputError(f"there is no database at {database.name}")
    return database


def _check_replaceable(out: Path, source: Path) -> None:
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    if out.is_file() and not out.samefile(source):
        with suppress(InputError), _existing(str(out)), closing(sqlite3.connect(out)) as earlier:
            # A database in service is in WAL mode, and a backup is not.
            if earlier.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                return
    raise InputError(f"{out} exists and is not an earlier backup, so it is not overwritten")


@contextmanager
def _draft(final: Path) -> Iterator[Path]:
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.resolve().with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with _explained(str(final)):
            yield draft
    finally:
        for suffix in ("", *_COMPANIONS):
            with suppress(OSError):
                Path(f"{draft}{suffix}").unlink()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise explain(DBAPIError(None, None, error), name, opening=False) from error


def _give_up_if_locked(status: int, remaining: int, total: int) -> None:
    """Python would try again for ever. SQLite has waited for its timeout by now."""
    if status == sqlite3.SQLITE_BUSY:
        raise MoetuneError("the database is locked by another process")


def _copy(source: SqliteFile, out: Path, name: str | None = None) -> None:
    """A checked copy that is whole without a log beside it."""
    with closing(source.connect()) as reading, closing(sqlite3.connect(out)) as copy:
        reading.backup(copy, progress=_give_up_if_locked)
        with _explained(name or str(source.path)):
            copy.execute("PRAGMA journal_mode = DELETE")
            [verdict] = copy.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise InputError(f"{name or source.path} is damaged: {verdict.splitlines()[-1]}")


def _keep_copy(database: SqliteFile, out: Path) -> bool:
    """Copy what a restore will replace. False if it is too damaged for SQLite to work on."""
    try:
        with _explained(str(database.path)):
            _copy(database, out)
    except MoetuneError as error:
        out.unlink(missing_ok=True)
        if "damaged" in str(error):
            return False
        raise
    with closing(sqlite3.connect(out)) as copy:
        tables = {name for (name,) in copy.execute("SELECT name FROM sqlite_master")}
    if tables and not tables & {"uq_results_best", "misses"}:
        out.unlink()
        raise InputError(f"{database.path} is another program's database, and is not replaced")
    return True


def _next_snapshot(path: Path) -> int:
    with suppress(InputError), _existing(str(path)) as database, database.read() as connection:
        return snapshots.next_snapshot(connection)
    return 0


def _free_name(path: Path) -> Path:
    count = 1
    while (name := Path(f"{path}.replaced-{count}")).exists():
        count += 1
    return name


def _move_aside(path: Path, to: Path | None) -> None:
    if to is not None:
        for suffix in ("", *_COMPANIONS):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{to}{suffix}")


def _put_in_place(draft: Path, final: Path, like: Path | None) -> None:
    if like is not None:
        shutil.copymode(like, draft)
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    for suffix in _COMPANIONS:  # SQLite would apply another file's log to this one
        Path(f"{final}{suffix}").unlink(missing_ok=True)
    draft.replace(final)
