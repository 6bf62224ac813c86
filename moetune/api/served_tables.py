"""Which body answers a request for a table. Each is written once, however many ranks ask."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, NamedTuple, TypeVar

from starlette.concurrency import run_in_threadpool

from moetune.api.gzip_parts import compress
from moetune.api.live import LiveTable, Snapshot
from moetune.api.table_bodies import Body, BodyWriter, Selection, body_of
from moetune.db.store import Store
from moetune.errors import MoetuneError
from moetune.files.text import MIB
from moetune.formats import runtime_rows
from moetune.spec import Entry, device_id
from moetune.table import Table
from moetune.targets.row_filter import has_value

_KEPT_BYTES = 32 * MIB  # in each lane
_KEPT_BODIES = 256

_T = TypeVar("_T")
Form = Literal["runtime", "whole", "first_release", "csv"]  # the methods of BodyWriter
Filters = tuple[tuple[str, int | str], ...]  # fields of a key, and their values


class Question(NamedTuple):
    device: str | None
    filters: Filters
    pinned: int | None


class Served(NamedTuple):
    database: str  # its identity
    snapshot: int
    body: Body | None  # None if the caller's table is up to date


class _Lane:
    """Requests that take turns. Those that wait hold no thread, so they never delay a push."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._kept: dict[Hashable, tuple[Hashable, int, Body]] = {}

    async def run(self, work: Callable[[], _T]) -> _T:
        async with self._turn:
            return await run_in_threadpool(work)

    def once(
        self, name: Hashable, version: Hashable, write: Callable[[], tuple[int, Body]]
    ) -> tuple[int, Body]:
        """What `write` gives. The latest version of each name is kept, as far as there is room."""
        kept = self._kept
        found = kept.pop(name, None)
        if found is None or found[0] != version:
            found = version, *write()
            while kept and (
                len(kept) >= _KEPT_BODIES
                or sum(len(body.compressed) for *_, body in (found, *kept.values())) > _KEPT_BYTES
            ):
                del kept[next(iter(kept))]
        kept[name] = found
        return found[1:]


class ServedTables:
    def __init__(self, store: Store, live: LiveTable) -> None:
        self._store, self._live = store, live
        self._writer = BodyWriter()
        # A lane for each kind of work, so that a large download does not hold up the polls.
        self._lanes = defaultdict[str, _Lane](_Lane)

    async def table(self, question: Question, form: Form) -> Served:
        lane = self._lanes[form if question.pinned is None else f"pinned {form}"]
        return await lane.run(lambda: self._table(lane, question, form))

    async def changes(self, device: str, database: str, since: int) -> Served | None:
        """What follows a caller's table; None if that table is not one of this database's."""
        now = self._live.current
        if database != now.identity:
            return None
        if _changed_at(now, device) <= since <= now.number:
            return Served(database, now.number, None)
        lane = self._lanes["changes"]
        return await lane.run(lambda: self._changes(lane, device, database, since))

    async def use_rows(self, question: Question, use: Callable[[Table], _T]) -> _T:
        """Call `use` with the table of every device, at the snapshot that was asked for."""

        def work() -> _T:
            now, number = self._snapshot(question.pinned)
            return use(now.table if number == now.number else self._store.table(None, number))

        return await self._lanes["rows"].run(work)

    def _snapshot(self, pinned: int | None) -> tuple[Snapshot, int]:
        now = self._live.current
        if pinned is None or pinned == now.number:
            return now, now.number
        self._store.check_snapshot(pinned)
        self._live.refresh()  # another replica may have handed that number out just now
        return self._live.current, pinned

    def _table(self, lane: _Lane, question: Question, form: Form) -> Served:
        now, number = self._snapshot(question.pinned)
        device = question.device
        # A runtime may be on a GPU that nothing has been tuned on yet. Its table is empty.
        if device is not None and form != "runtime":
            now.table.check_device(device)
        changed = _changed_at(now, device)

        def write() -> tuple[int, Body]:
            is_current = changed <= number <= now.number
            table = now.table if is_current else self._store.table(device, number)
            # A pinned table's layers must not take the place of today's.
            writer = self._writer if question.pinned is None else BodyWriter()
            return number, getattr(writer, form)(_select(table, question))

        name = question._replace(device=device and device_id(device))
        version = now.history, now.identity, changed if question.pinned is None else None
        return Served(now.identity, number, lane.once(name, version, write)[1])

    def _changes(self, lane: _Lane, device: str, database: str, since: int) -> Served | None:
        if since > self._live.current.number:
            self._live.refresh()  # the caller may have come from a replica that is ahead
        now = self._live.current
        if database != now.identity or since > now.number:
            return None
        if _changed_at(now, device) <= since:
            return Served(database, now.number, None)

        def of_device(rows: Iterable[Entry]) -> list[Entry]:
            return [row for row in rows if device_id(row.key.device) == device_id(device)]

        def write() -> tuple[int, Body]:
            changes = self._store.changes_since(since)
            if changes.identity != database:
                raise MoetuneError("the database was restored just now: ask again")
            withdrawn = None if changes.withdrawn is None else of_device(changes.withdrawn)
            best, removed = of_device(changes.entries), of_device(changes.removed)
            lines = runtime_rows.to_lines(runtime_rows.Rows(best, removed, withdrawn, since))
            return changes.snapshot, body_of([compress("".join(lines))])

        version = now.history, database, now.number
        return Served(database, *lane.once((device_id(device), since), version, write))


def _changed_at(now: Snapshot, device: str | None) -> int:
    return now.number if device is None else now.unchanged_since.get(device_id(device), 0)


def _select(table: Table, question: Question) -> Selection:
    def is_wanted(row: Entry) -> bool:
        return all(has_value(row.key, *pair) for pair in question.filters)

    if question.device is not None:
        table = table.for_device(question.device)
    layers, withdrawn = table.layers, table.withdrawn
    if question.filters:
        layers = {layer: rows for layer, rows in layers.items() if is_wanted(rows[0])}
        withdrawn = tuple(filter(is_wanted, withdrawn))
    return Selection(layers, table.devices, withdrawn, question.device is not None)
