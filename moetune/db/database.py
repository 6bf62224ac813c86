"""Connections to SQLite and PostgreSQL: transactions, and drivers' errors in plain words."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, exc, make_url

from moetune import settings
from moetune.db import migrate
from moetune.db.schema import metadata
from moetune.errors import InputError, MoetuneError
from moetune.formats.text import DISK_FULL, MIB

LOCK_TIMEOUT_S = 60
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
        url = _parse(settings.database_location(location))
        self.path = Path(url.database or "") if url.drivername == "sqlite" else None
        hidden = url.difference_update_query(["password"]).render_as_string(hide_password=True)
        self.name = str(self.path or hidden)  # safe to print
        self.exists = True
        self._engine = _sqlite(self.path) if self.path else _postgres(url)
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
        """A transaction that sees one snapshot, and neither waits for writers nor holds them up."""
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
            self.exists, self._engine = False, _sqlite(None)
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
            if self.path and self.path.stat().st_size <= _CHECKED_BYTES:
                verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
                if verdict != "ok":
                    raise InputError(f"{self.name} is damaged: {verdict.splitlines()[-1]}")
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
                if _code(error) != "BUSY" or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextmanager
    def translated(self, opening: bool = False) -> Iterator[None]:
        """Turn the driver's errors into ours, naming this database."""
        try:
            yield
        except exc.DBAPIError as error:
            raise _explain(error, self.name, opening) from error
        except exc.TimeoutError as error:
            raise MoetuneError(f"{self.name} is busy: every connection is in use") from error
        except OSError as error:
            if not opening:
                raise
            kind = MoetuneError if error.errno in DISK_FULL else InputError
            raise kind(f"cannot open {self.name}: {error.strerror}") from error


def _parse(location: str) -> URL:
    if "://" in location:
        try:
            url = make_url(location)
        except (exc.ArgumentError, ValueError):
            raise InputError("the database URL is malformed") from None
        backend = url.drivername.partition("+")[0]
        if backend in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
        if backend != "sqlite" or not url.database:
            raise InputError(
                f"a database is a file path, sqlite:///PATH or postgresql://..., not {backend}://"
            )
        location = url.database
    return URL.create("sqlite", database=os.path.expanduser(location))  # noqa: PTH111 - never raises


def _sqlite(path: Path | None) -> Engine:
    def connect() -> sqlite3.Connection:
        uri = path.absolute().as_uri() if path else ":memory:"
        # WAL needs files beside the database. Where nobody is writing and we cannot, do without.
        if path and not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists():
            uri += "?immutable=1"
        connection = sqlite3.connect(
            uri, LOCK_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA synchronous = NORMAL")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    # Each connection to memory would be a database of its own.
    size, overflow = (5, -1) if path else (1, 0)
    return create_engine(
        "sqlite://", creator=connect, poolclass=QueuePool, pool_size=size, max_overflow=overflow
    )


def _postgres(url: URL) -> Engine:
    try:
        return create_engine(
            url.set(query={"connect_timeout": "10", **url.query}),
            pool_pre_ping=True,
            isolation_level="READ COMMITTED",  # a writer must see what it waited for
        )
    except ImportError:
        raise InputError("PostgreSQL needs psycopg: install moetune's postgres extra") from None


def _code(error: exc.DBAPIError) -> str:
    """SQLite's primary result code, such as BUSY, or PostgreSQL's SQLSTATE."""
    if name := getattr(error.orig, "sqlite_errorname", None):
        return str(name).split("_")[1]
    return getattr(error.orig, "sqlstate", None) or ""


def _explain(error: exc.DBAPIError, name: str, opening: bool) -> MoetuneError:
    code, cause = _code(error), str(error.orig).partition("\n")[0]
    if code in ("FULL", "53100"):
        return MoetuneError(f"cannot write {name}: the disk is full; what was stored is intact")
    if code == "IOERR":
        return MoetuneError(f"cannot use {name}: {cause}; is the disk full?")
    if code == "BUSY":
        return MoetuneError(f"{name} is locked by another process (waited {LOCK_TIMEOUT_S} s)")
    if code in ("NOTADB", "CORRUPT", "ERROR", "42P01", "42703"):
        return InputError(f"{name} is damaged, or not a moetune database: {cause}")
    if opening or code in ("CANTOPEN", "READONLY", "PERM", "42501"):
        return InputError(f"cannot use {name}: {cause}")
    return MoetuneError(f"the database {name} failed: {cause}")
