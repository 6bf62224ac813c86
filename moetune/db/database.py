"""An open database: checked, migrated, and used through transactions."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Self

from sqlalchemy import Connection, Engine, exc

from moetune.db import migrate, snapshots
from moetune.db.backends import parse_location, postgres_engine
from moetune.db.errors import (
    LOCK_TIMEOUT_S,
    DamagedRowError,
    UnusableDatabaseError,
    error_code,
    explain,
    replaced_error,
)
from moetune.db.integrity import find_damage
from moetune.db.schema import metadata
from moetune.db.sqlite_file import SqliteFile, memory_engine
from moetune.errors import InputError, MoetuneError
from moetune.files.text import DISK_FULL, MIB
from moetune.spec import settings

# A larger file would delay every command, so its damage shows only when a damaged page is read.
_CHECKED_BYTES = 16 * MIB
_ADVISORY_LOCK = int.from_bytes(b"moetune")
# Alembic keeps the migration in progress in module globals.
_MIGRATING = threading.Lock()
_NO_WRITE = ("READONLY", "CANTOPEN", "PERM", "FULL", "IOERR")


def _migrate(engine: Engine, name: str, *first: str) -> None:
    with _MIGRATING, engine.begin() as connection:
        for statement in first:
            connection.exec_driver_sql(statement)
        migrate.upgrade(connection, name)


class Database:
    """An open database at the newest schema. Threads may share it.

    With `create=False`, one that does not exist yet reads as empty, and nothing is created.
    An older SQLite file that cannot be written, or with `upgrade=False` must not be, is read
    through a migrated copy in memory. If the database is deleted or replaced, other than by a
    restore, every transaction from then on fails.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        create: bool = True,
        *,
        upgrade: bool = True,
    ) -> None:
        self.name, self.path, options = parse_location(settings.database_location(location))
        self.exists = True
        self._file = SqliteFile(self.path, options) if self.path else None
        self._engine = self._file.engine if self._file else postgres_engine(options)
        self._known_eras: set[str] = set()
        # For a copy in memory: why the file keeps its older schema, and its stamp when copied.
        self._not_upgraded: MoetuneError | None = None
        self._copied_at: object = None
        self._copying = threading.Lock()
        try:
            with self.translated(opening=True):
                self._open(create, upgrade)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    @property
    def is_older_schema(self) -> bool:
        """Whether the file still has an earlier release's schema. It then takes no writes."""
        return self._not_upgraded is not None

    def read(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one state, and neither waits for writers nor holds them up."""
        if self._engine.name == "sqlite":
            return self._transaction("BEGIN")
        return self._transaction("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that no other writer overlaps, so it may read and then decide."""
        if not self.exists:
            raise InputError(f"there is no database at {self.name}")
        if self._not_upgraded:
            raise type(self._not_upgraded)(str(self._not_upgraded))
        with self._transaction(self._lock) as connection:
            yield connection
            self._known_eras.add(snapshots.current_era(connection).id)  # it may have begun one
        if self._file:  # a write into a file that has just gone must not be called done
            self._file.check(self._known_eras)
            if self._file.has_lost_its_log():
                self._pragma("wal_checkpoint(TRUNCATE)")

    @property
    def _lock(self) -> str:
        if self._engine.name == "sqlite":
            return "BEGIN IMMEDIATE"
        return f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"

    @contextmanager
    def _transaction(self, *first: str) -> Iterator[Connection]:
        with self.translated():
            if self._not_upgraded:
                self._refresh_copy()
            elif self._file:
                self._file.check(self._known_eras)
            with self._engine.begin() as connection:
                for statement in first:
                    connection.exec_driver_sql(statement)
                if self._known_eras:
                    self._check_era(connection)
                yield connection

    def _check_era(self, connection: Connection) -> None:
        era = snapshots.current_era(connection)
        if era.id not in self._known_eras:
            if not era.restored:
                raise replaced_error(self.name)
            self._known_eras |= snapshots.era_ids(connection)

    def _open(self, create: bool, upgrade: bool) -> None:
        version = None
        if self.path is None or self.path.exists():
            version = self._inspect()
        elif create and not self.path.parent.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        if version is None and not create:
            self.close()
            self.exists, self._engine = False, memory_engine()
            metadata.create_all(self._engine)
            return
        if version != migrate.known_versions()[-1]:
            self._upgrade_or_copy(is_new=version is None, upgrade=upgrade)
        elif create and self.path:
            with suppress(exc.OperationalError):  # a backup comes without, and may be read-only
                self._pragma("journal_mode = WAL")
        if not self.is_older_schema:
            with self.read() as connection:
                self._known_eras = snapshots.era_ids(connection)
            if self._file:
                self._file.watch()

    def _upgrade_or_copy(self, is_new: bool, upgrade: bool) -> None:
        if self._file and not upgrade and not is_new:
            self._not_upgraded = InputError(f"{self.name} is open for reading only")
        else:
            try:
                with self.translated(opening=True):
                    self._upgrade()
                return
            except MoetuneError as error:
                cause = error.__cause__
                is_unwritable = isinstance(cause, exc.DBAPIError) and error_code(cause) in _NO_WRITE
                if is_new or not is_unwritable:
                    raise
                self._not_upgraded = error
        self.close()
        self._refresh_copy()

    def _refresh_copy(self) -> None:
        assert self._file is not None
        with self._copying:
            if (stamp := self._file.stamp()) != self._copied_at:
                with closing(self._file.connect()) as source:
                    copy = memory_engine(source)
                _migrate(copy, self.name, "PRAGMA foreign_keys = OFF", "BEGIN")
                self._engine, self._copied_at = copy, stamp

    def _inspect(self) -> str | None:
        if self.path and not self.path.is_file():
            raise InputError(f"{self.name} is not a file: a database needs a file name")
        if self.path and 0 < self.path.stat().st_size < 512:  # SQLite takes one byte as empty
            raise InputError(f"{self.name} is damaged, or not a database")
        if self.path is None:
            self._engine.connect().close()  # here, a failure to connect is the location's fault
        with self.read() as connection:
            version = migrate.schema_version(connection, self.name)
            is_small = self.path and self.path.stat().st_size <= _CHECKED_BYTES
            if is_small and (damage := find_damage(connection, version)):
                raise InputError(f"{self.name} is damaged: {damage}")
        return version

    def _upgrade(self) -> None:
        first = [self._lock]
        if self.path:
            self._enable_wal()
            # Rebuilding a table with foreign keys on would take the rows that refer to it along.
            first.insert(0, "PRAGMA foreign_keys = OFF")
        _migrate(self._engine, self.name, *first)
        self._engine.dispose()

    def _pragma(self, text: str) -> None:
        with self._engine.connect() as connection:
            connection.exec_driver_sql(f"PRAGMA {text}")

    def _enable_wal(self) -> None:
        # This statement ignores the busy timeout when two processes issue it at once.
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while True:
            try:
                self._pragma("journal_mode = WAL")
                return
            except exc.OperationalError as error:
                if error_code(error) != "BUSY" or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextmanager
    def translated(self, opening: bool = False) -> Iterator[None]:
        """Turn the driver's errors into ours, naming this database."""
        try:
            yield
        except exc.DBAPIError as error:
            raise explain(error, self.name, opening) from error
        except sqlite3.Error as error:
            raise explain(exc.DBAPIError(None, None, error), self.name, opening) from error
        except DamagedRowError as error:
            message = f"{self.name} is damaged: a row cannot be read ({error!s:.200})"
            raise UnusableDatabaseError(message) from error
        except exc.TimeoutError as error:
            raise MoetuneError(f"{self.name} is busy: every connection is in use") from error
        except OSError as error:
            if not opening:
                raise
            kind = MoetuneError if error.errno in DISK_FULL else InputError
            raise kind(f"cannot open {self.name}: {error.strerror}") from error
