"""Where stored configs come from: a service, a database or a table file."""

import hashlib
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from moetune.errors import InputError, MoetuneError
from moetune.formats.tables import is_database, read_table, write_table
from moetune.spec import Device, Key, device_id, settings
from moetune.table import Table

log = logging.getLogger("moetune")

_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class Source(Protocol):
    """One device's table, in memory."""

    table: Table
    error: str | None  # why `table` may be out of date

    def report_miss(self, key: Key) -> None: ...

    def close(self) -> None: ...


@dataclass
class FixedSource:
    """A table that was read once, from a place where nobody listens for misses."""

    table: Table
    error: str | None = None

    def report_miss(self, key: Key) -> None:
        pass

    def close(self) -> None:
        pass


def is_service(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def is_table_file(location: str) -> bool:
    """Whether it is not a database. One too damaged to show that is known by its suffix."""
    if "://" in location:
        return False
    path = Path(location).expanduser()
    return not is_database(path) and path.suffix.lower() not in _DATABASE_SUFFIXES


def printable(location: str | None) -> str:
    """A location without the password that a URL may hold. None is the local database."""
    location = location or settings.database_location()
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return location
    # A password may come before the host or in the query, and may itself hold @ or ?.
    start = re.search(r"\?\w+=", rest)
    address, query = (rest[: start.start()], rest[start.start() :]) if start else (rest, "")
    if "@" in query and "@" not in address and ":" in address:
        return f"{scheme}://..."
    pin = query if re.fullmatch(r"\?snapshot=[0-9]+", query) else ""
    return f"{scheme}://{address.rpartition('@')[2]}{pin}"


def open_source(location: str | None, device: Device, on_change: Callable[[], None]) -> Source:
    """Read a source, or failing that its last snapshot. None is the local database, if any."""
    if location is not None and is_service(location):
        from moetune.runtime.client import Client

        return Client(location, device, on_change=on_change)
    snapshot = _snapshot_path(settings.database_location(location), device)
    try:
        table = read_source(location, device.name)
    except MoetuneError as error:
        if not snapshot.is_file():
            raise
        source = FixedSource(read_table(snapshot), f"{error}; using its last snapshot")
        log.warning("moetune: %s", source.error)
        return source
    # A read-only home must not keep a model from running.
    with suppress(OSError, MoetuneError):
        if table.entries or table.withdrawn or snapshot.exists():
            write_table(table, snapshot)
    return FixedSource(table)


def _snapshot_path(location: str, device: Device) -> Path:
    if "://" not in location:
        location = str(Path(location).absolute())
    digest = hashlib.sha256(f"{location} {device_id(device.name)}".encode()).hexdigest()
    return settings.cache_dir() / f"snapshot-{digest[:16]}.json"


def read_source(location: str | None, device_name: str | None) -> Table:
    """One device's rows, or all, of a database or a table file."""
    local, location = location is None, settings.database_location(location)
    # Most users of the ops have no database, and should not wait for SQLAlchemy to load.
    if local and "://" not in location and not Path(location).expanduser().exists():
        return Table()
    if not local and is_table_file(location):
        table = read_table(Path(location).expanduser())
        return table if device_name is None else table.for_device(device_name)
    from moetune.db.store import Store

    # Running a model must not lock an earlier release out of a file that they share.
    with Store(location, create=False, upgrade=False) as store:
        if not store.exists and not local:
            raise InputError(f"there is no database at {store.name}")
        return store.table(device_name)
