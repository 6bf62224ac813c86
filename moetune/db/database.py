"""An open database: checked, migrated, and used through transactions."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, exc

from moetune.db import migrate
from moetune.db.backends import parse_location, postgres_engine, sqlite_engine
from moetune.db.errors import (
    LOCK_TIMEOUT_S,
    DamagedRowError,
    UnusableDatabaseError,
    error_code,
    explain,
)
from moetune.db.integrity import find_damage
from moetune.db.schema import metadata
from moetune.errors import InputError, MoetuneError
from moetune.files.text import DISK_FULL, MIB
from moetune.spec import settings

# A larger file would delay every command, so its damage shows only when a damaged page is read.
_CHECKED_BYTES = 16 * MIB
_ADVISORY_LOCK = int.from_bytes(b"moetune")
# Alembic keeps the migration in progress in module globals.
_MIGRATING = threading.Lock()


class Database:
    """An open database at the newest schema. Threads may share it.

    With `create=False`, one that does not exist yet reads as empty, and nothing is created.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None, create: bool = True) -> None:
        url = parse_location(settings.database_location(location))
        self.path = Path(url.database or "") if url.drivername == "sqlite" else None
        # Safe to print: str() masks a password before the host, and one in the query is dropped.
        self.name = str(self.path or url.difference_update_query(["password"]))
        self.exists = True
        self._engine = sqlite_engine(self.path) if self.path else postgres_engine(url)
        try:
            with self.translated(opening=True):
                self._open(create)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    def read(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one state, and neither waits for writers nor holds them up."""
        if self._engine.name == "sqlite":
            return self._transaction("BEGIN")
        return self._transaction("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def write(self) -> AbstractContextManager[Connection]:
        """A transaction that no other writer overlaps, so it may read and then decide."""
        if not self.exists:
            raise InputError(f"there is no database at {self.name}")
        return self._transaction(self._lock)

    @property
    def _lock(self) -> str:
        if self._engine.name == "sqlite":
            return "BEGIN IMMEDIATE"
        return f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"

    @contextmanager
    def _transaction(self, *first: str) -> Iterator[Connection]:
        with self.translated(), self._engine.begin() as connection:
            for statement in first:
                connection.exec_driver_sql(statement)
            yield connection

    def _open(self, create: bool) -> None:
        version = None
        if self.path is None or self.path.exists():
            version = self._inspect()
        elif create and not self.path.parent.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        if version is None and not create:
            self.close()
            self.exists, self._engine = False, sqlite_engine(None)
            metadata.create_all(self._engine)
        elif version != migrate.known_versions()[-1]:
            self._upgrade()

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
        with _MIGRATING, self._transaction(*first) as connection:
            migrate.upgrade(connection, self.name)
        self._engine.dispose()

    def _enable_wal(self) -> None:
        # This statement ignores the busy timeout when two processes issue it at once.
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while True:
            try:
                with self._engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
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
