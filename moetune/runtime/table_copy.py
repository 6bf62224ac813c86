"""A service's table on disk, for a start while the service is away.

It is two files, each replaced atomically: a whole table, and the changes since. So a push costs a
small write. The ranks of one machine share the files, and any of them may be the last to write.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from moetune.files.text import write_atomic
from moetune.formats import runtime_rows
from moetune.formats.runtime_rows import Head, Rows
from moetune.spec import Entry
from moetune.table import Table
from moetune.table.toolchains import Slot, slot_of

MAX_CHANGES = 1000  # with more than these, the whole table is written again
_DAMAGE = (OSError, ValueError, RecursionError)  # a damaged file is as good as none


class Version(NamedTuple):
    """What the service called a table. The first release's service names no database."""

    etag: str = ""
    database: str = ""
    snapshot: int | None = None


class _Change(NamedTuple):
    snapshot: int  # the one with which it arrived
    row: Entry
    is_removed: bool


class TableCopy:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._changes_path = path.with_suffix(".changes.jsonl")
        self._is_sound = False
        self._restart(None)

    def load(self) -> tuple[Table, Version]:
        """The copy, or an empty table."""
        table, version = Table(), Version()
        with suppress(*_DAMAGE):
            head, rows = _read(self.path)
            table, version = rows.applied_to(table), _version(head)
            self._is_sound = True
            self._restart(version.snapshot)
            head, rows = _read(self._changes_path)
            if _leads_on(version, rows.since, _version(head)):
                table, version = rows.applied_to(table), _version(head)
                self._note(rows, version)
        return table, version

    def keep(self, table: Table, version: Version, received: Rows) -> None:
        """Store the table that `received` has just led to."""
        if received.since is None:
            self._restart(version.snapshot)
        else:
            self._note(received, version)
        # A file that could not be loaded is written again, whatever its first line says.
        stored = self._stored_version() if self._is_sound else Version()
        is_same_database = bool(version.database) and stored.database == version.database
        is_ahead = is_same_database and (stored.snapshot or 0) > (version.snapshot or 0)
        if (version.etag and stored == version) or (is_ahead and received.since is not None):
            return  # another rank has written it
        if received.since is not None and _leads_on(stored, self._since, version):
            changes = self._changes_after(stored.snapshot or 0, table)
            if changes.size <= MAX_CHANGES:
                _write(self._changes_path, changes, version)
                return
        with suppress(OSError):
            self._changes_path.unlink()
        _write(self.path, Rows(table.entries, (), table.withdrawn), version)
        self._is_sound = True
        self._restart(version.snapshot)

    def _restart(self, snapshot: int | None) -> None:
        self._since = snapshot  # every change after this one is noted
        self._changes: dict[Slot, _Change] = {}
        self._withdrawn_at = 0

    def _note(self, rows: Rows, version: Version) -> None:
        snapshot = version.snapshot or 0
        for is_removed, changed in ((True, rows.removed), (False, rows.best)):
            self._changes |= {slot_of(row): _Change(snapshot, row, is_removed) for row in changed}
        if rows.withdrawn is not None:
            self._withdrawn_at = snapshot

    def _changes_after(self, snapshot: int, table: Table) -> Rows:
        later = [change for change in self._changes.values() if change.snapshot > snapshot]
        self._since, self._changes = snapshot, {slot_of(change.row): change for change in later}
        return Rows(
            [change.row for change in later if not change.is_removed],
            [change.row for change in later if change.is_removed],
            table.withdrawn if self._withdrawn_at > snapshot else None,
            snapshot,
        )

    def _stored_version(self) -> Version:
        with suppress(*_DAMAGE), self.path.open("rb") as file:
            return _version(runtime_rows.read_head(file.readline()))
        return Version()


def _leads_on(table: Version, since: int | None, result: Version) -> bool:
    """Whether the changes from `since` up to `result` apply: they do to any table in between."""
    if since is None or table.snapshot is None or result.snapshot is None:
        return False
    return table.database == result.database and since <= table.snapshot <= result.snapshot


def _version(head: Head) -> Version:
    return Version(head.etag, head.database, head.snapshot)


def _read(path: Path) -> tuple[Head, Rows]:
    with path.open("rb") as file:
        return runtime_rows.from_lines(file)


def _write(path: Path, rows: Rows, version: Version) -> None:
    write_atomic(path, runtime_rows.to_lines(rows, **version._asdict()))
