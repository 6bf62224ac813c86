"""From a path or URL to connections, for SQLite and PostgreSQL."""

import os
import sqlite3
from pathlib import Path

from sqlalchemy import URL, Engine, NullPool, QueuePool, create_engine, exc, make_url

from moetune.db.errors import LOCK_TIMEOUT_S
from moetune.errors import InputError


def parse_location(location: str) -> URL:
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
    # An unset shell variable must not mean the default database, nor :memory: a file so named.
    if location.strip() in ("", ":memory:"):
        raise InputError(f"a database needs a file name or a URL, not {location!r}")
    return URL.create("sqlite", database=os.path.expanduser(location))  # noqa: PTH111 - never raises


def sqlite_engine(path: Path | None) -> Engine:
    """Connections to a file, or with None to memory."""
    read_only = path is not None and path.parent.exists() and not os.access(path.parent, os.W_OK)

    def connect() -> sqlite3.Connection:
        uri = path.absolute().as_uri() if path else ":memory:"
        # WAL needs files beside the database. Where nobody is writing and we cannot, do without.
        if read_only and not Path(f"{path}-wal").exists():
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

    if read_only:  # an immutable connection, if kept, would never see the owner's later writes
        return create_engine("sqlite://", creator=connect, poolclass=NullPool)
    # Each connection to memory would be a database of its own.
    size, overflow = (5, -1) if path else (1, 0)
    return create_engine(
        "sqlite://", creator=connect, poolclass=QueuePool, pool_size=size, max_overflow=overflow
    )


def postgres_engine(url: URL) -> Engine:
    try:
        return create_engine(
            url.set(query={"connect_timeout": "10", **url.query}),
            pool_pre_ping=True,
            isolation_level="READ COMMITTED",  # a writer must see what it waited for
        )
    except ImportError:
        raise InputError("PostgreSQL needs psycopg: install moetune's postgres extra") from None
