"""Connections to an SQLite file, which may be read-only, on a full disk, or replaced while open."""

import os
import sqlite3
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlencode

from sqlalchemy import Engine, NullPool, QueuePool, create_engine, event, exc
from sqlalchemy.pool import ConnectionPoolEntry

from moetune.db.errors import LOCK_TIMEOUT_S, UnusableDatabaseError, replaced_error
from moetune.db.snapshots import Era

_LATEST_ERA = "SELECT id, first_snapshot, restored FROM eras ORDER BY first_snapshot DESC LIMIT 1"


class _Connection(sqlite3.Connection):
    is_exclusive = False


def _connect(uri: str, timeout_s: float, exclusive: bool = False) -> _Connection:
    connection = sqlite3.connect(
        uri, timeout_s, isolation_level=None, check_same_thread=False, uri=True, factory=_Connection
    )
    try:
        if exclusive:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.is_exclusive = True
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = NORMAL")  # also the first read of the file
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def memory_engine(source: sqlite3.Connection | None = None) -> Engine:
    """A database in memory: empty, or a copy."""
    connection = _connect(":memory:", LOCK_TIMEOUT_S)
    if source is not None:
        source.backup(connection)
    # Each connection to memory would be a database of its own.
    return create_engine(
        "sqlite://", creator=lambda: connection, poolclass=QueuePool, pool_size=1, max_overflow=0
    )


def _close_if_exclusive(connection: _Connection | None, entry: ConnectionPoolEntry) -> None:
    if connection is not None and connection.is_exclusive:  # it keeps everybody else out
        entry.invalidate()


class SqliteFile:
    def __init__(self, path: Path, options: Mapping[str, str]) -> None:
        self.path = path.absolute()
        self._name, self._options = str(path), dict(options)
        self._timeout_s = float(self._options.pop("timeout", LOCK_TIMEOUT_S))
        self._log = Path(f"{os.path.realpath(path)}-wal")
        self._in_read_only_folder = path.parent.exists() and not os.access(path.parent, os.W_OK)
        self._watching = threading.Lock()
        self._seen: os.stat_result | None = None
        self._had_era = False
        if self._in_read_only_folder:
            # An immutable connection, if kept, would never see the owner's later writes.
            self.engine = create_engine("sqlite://", creator=self.connect, poolclass=NullPool)
        else:
            self.engine = create_engine(
                "sqlite://", creator=self.connect, poolclass=QueuePool, max_overflow=-1
            )
            event.listen(self.engine, "checkin", _close_if_exclusive)

    def connect(self) -> sqlite3.Connection:
        # WAL needs files beside the database. Where nobody is writing and we cannot, do without.
        if self._in_read_only_folder and not self._log.exists():
            return _connect(self._uri(immutable="1"), self._timeout_s)
        try:
            return _connect(self._uri(), self._timeout_s)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith(("SQLITE_IOERR", "SQLITE_FULL")):
                # No room for the log's shared index. A connection on its own keeps it in memory.
                return _connect(self._uri(), self._timeout_s, exclusive=True)
            raise

    def _uri(self, **more: str) -> str:
        # Once the file has been seen, its absence must not bring an empty one into being.
        mode = {"mode": "rw"} if self._seen else {}
        return f"{self.path.as_uri()}?{urlencode(mode | self._options | more)}"

    def stamp(self) -> tuple[object, ...]:
        """Changes with every write."""
        found = []
        for path in (self.path, self._log):
            with suppress(OSError):
                status = path.stat()
                found += [status.st_ino, status.st_mtime_ns] if status.st_size else []
        return tuple(found)

    def watch(self) -> None:
        """From now on, `check` holds the path against the file that is there now."""
        self._seen, self._had_era = self.path.stat(), bool((era := self._era_on_disk()) and era.id)

    def check(self, known_eras: set[str]) -> None:
        """Raise if the file has gone, or holds another database that no restore put there.

        Open connections would not notice: they go on with the old file, or with its pages.
        """
        with self._watching:
            if (seen := self._seen) is None:
                return
            try:
                now = self.path.stat()
            except OSError as error:
                why = "was deleted" if isinstance(error, FileNotFoundError) else error.strerror
                message = f"the database {self._name} {why} while in use: restore it from a backup"
                raise UnusableDatabaseError(message) from None
            is_moved = not os.path.samestat(seen, now)
            if not is_moved and (seen.st_mtime_ns, seen.st_size) == (now.st_mtime_ns, now.st_size):
                return
            if is_moved:
                self._let_go()
            era = self._era_on_disk()
            if era is None and not is_moved:  # a checkpoint may be half done: ask again next time
                return
            is_same = (
                era and not is_moved and (era.id in known_eras or not (era.id or self._had_era))
            )
            if not (is_same or (era and era.restored)):
                raise replaced_error(self._name)
            self._seen = now

    def has_lost_its_log(self) -> bool:
        return self._seen is not None and not self._log.exists()

    def _let_go(self) -> None:
        """Close the old file, with its log emptied: SQLite would apply that to the new file."""
        pool = self.engine.pool
        if isinstance(pool, QueuePool) and pool.checkedin():
            with suppress(exc.DBAPIError), self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        self.engine.dispose()

    def _era_on_disk(self) -> Era | None:
        """What the file says without its log. None if it cannot be read."""
        try:
            with closing(_connect(self._uri(immutable="1"), 0)) as connection:
                if not connection.execute("PRAGMA table_info(eras)").fetchone():
                    return Era("", 1, False)
                row = connection.execute(_LATEST_ERA).fetchone()
        except sqlite3.Error:
            return None
        return Era(*row) if row else None
