"""The store: runs, every trial, the best configs and their history."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, select, update

from moetune.db import encoding, results, schema, snapshots, undo, winners
from moetune.db.database import Database
from moetune.db.errors import UnknownSnapshotError
from moetune.db.results import Outcome
from moetune.db.runs import put_run, put_trials
from moetune.spec import Config, Device, Entry, Key, Run, Shape, Toolchain, Trial, device_id
from moetune.spec.bulk import collector_paused
from moetune.spec.devices import find_device
from moetune.spec.versions import installed_triton
from moetune.table import Table, unknown_device
from moetune.table.history import Fate, FormerWinner, Rollback
from moetune.table.lookup import key_order
from moetune.table.promotion import supersedes
from moetune.table.toolchains import rows_for, slot_of
from moetune.table.verdicts import brief_config

__all__ = ["Changes", "Outcome", "Store", "count_outcomes"]

_ENTRIES = select(*encoding.ENTRY_COLUMNS)
_BEST = _ENTRIES.where(schema.results.c.until.is_(None))


class _ChangedRows(NamedTuple):
    snapshot: int
    entries: list[Entry]
    devices: list[Device]


class Changes(_ChangedRows):
    """What to pass to `Table.updated`, and the snapshot number of the result.

    Released programs unpack it into three values, so the rest are attributes only.
    """

    removed: Sequence[Entry] = ()  # rows that have gone, with no other in their place
    withdrawn: Sequence[Entry] | None = None  # all of `Table.withdrawn`, if that has changed
    identity: str = ""  # of the database

    @property
    def snapshot_number(self) -> int:
        """The first release's name for `snapshot`."""
        return self.snapshot


class Store(Database):
    """Each method is one transaction, committed when it returns."""

    def start_run(self, run: Run) -> None:
        """Record a run and its device. Doing so again changes nothing."""
        with self.write() as connection:
            put_run(connection, run)

    def finish_run(self, run_id: str) -> None:
        with self.write() as connection:
            change = update(schema.runs).filter_by(id=run_id).values(finished_at=time.time())
            connection.execute(change)

    def add_trials(self, trials: Iterable[Trial]) -> None:
        """Record trials, but none whose run already has one of that number."""
        with self.write() as connection:
            put_trials(connection, trials)

    def run(self, run_id: str) -> Run | None:
        with self.read() as connection:
            row = connection.execute(select(schema.runs).filter_by(id=run_id)).first()
            return None if row is None else encoding.read_run(row)

    def runs(
        self,
        shape: Shape | None = None,
        device: str | None = None,
        target: str | None = None,
        routing: str | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """The runs that match every filter given, oldest first; with `limit`, the latest ones."""
        columns = schema.runs.c
        query = _matching_runs(shape, device, target, routing)
        query = query.order_by(columns.started_at.desc(), columns.id.desc())
        if shape is None:  # with a shape, `_runs` drops more rows, so the limit comes after it
            query = query.limit(limit)
        with self.read() as connection:
            return list(islice(_runs(connection, query, shape), limit))[::-1]

    def trials(self, run_id: str) -> list[Trial]:
        """One run's trials, in order."""
        query = select(schema.trials).filter_by(run_id=run_id).order_by(schema.trials.c.number)
        with self.read() as connection:
            return [encoding.read_trial(row) for row in connection.execute(query)]

    def best(self, key: Key, toolchain: Toolchain | None = None) -> Entry | None:
        """The key's row for a toolchain, by default this installation's; else another's."""
        with self.read() as connection:
            found = list(_entries(connection, _BEST.filter_by(key_id=encoding.key_id(key))))
        triton = toolchain.triton if toolchain else installed_triton()
        return next(iter(rows_for(found, triton)), None)

    def history(self, key: Key) -> list[Entry]:
        """The key's former winners, latest first. Its best configs are not among them."""
        return self.histories([key])[0]

    def histories(self, keys: Iterable[Key]) -> list[list[Entry]]:
        """`history` of each key. `former_winners` also says what became of each winner."""
        key_ids = [encoding.key_id(key) for key in keys]
        with self.read() as connection:
            stored = winners.of_key_ids(connection, key_ids)
        return [[past.entry for past in winners.former(stored[name])] for name in key_ids]

    def former_winners(
        self, device: str | None = None, *, experts: int | None = None, ffn: int | None = None
    ) -> list[FormerWinner]:
        """Those that match the filters, each with its fate: key by key, and latest first.

        Keys whose last row was withdrawn are among them.
        """
        columns = schema.results.c
        filters = _given(device_id=device and device_id(device), experts=experts, ffn=ffn)
        ended = select(columns.key_id).filter_by(**filters).where(columns.until.is_not(None))
        with self.read() as connection:
            stored = winners.by_key(connection, winners.WINNERS.where(columns.key_id.in_(ended)))
        found = [past for rows in stored.values() for past in winners.former(rows)]
        return sorted(found, key=lambda past: (key_order(past.entry.key), past.entry.key.tokens))

    def barred_configs(self, key: Key) -> set[Config]:
        """The key's configs, in brief, that were rolled back or withdrawn and not allowed since."""
        with self.read() as connection:
            return winners.barred_configs(winners.of_key(connection, key))

    def count_barred(self, entries: Sequence[Entry]) -> int:
        """How many of these rows have a config that is barred for their key."""
        key_ids = [encoding.key_id(entry.key) for entry in entries]
        with self.read() as connection:
            stored = winners.of_key_ids(connection, key_ids)
        return sum(
            brief_config(entry.key, entry.config) in winners.barred_configs(stored[name])
            for entry, name in zip(entries, key_ids, strict=True)
        )

    def save_best(self, entry: Entry) -> Outcome:
        """Make an entry best for its Triton release, unless its config is barred."""
        return self.offer([entry], force=True)[0]

    def offer(
        self,
        entries: Iterable[Entry],
        *,
        devices: Iterable[Device] = (),
        runs: Iterable[Run] = (),
        trials: Iterable[Trial] = (),
        force: bool = False,
    ) -> list[Outcome]:
        """Store results from elsewhere, all or none. Offering them again changes nothing.

        An entry becomes best under the promotion rule, or with `force` regardless of it.
        A config that was rolled back or withdrawn never does.
        """
        with self.write() as connection:
            results.put_devices(connection, devices, overwrite=force)
            for run in runs:
                put_run(connection, run)
            put_trials(connection, trials)
            return results.put(connection, entries, None if force else supersedes)

    def rollback(self, keys: Iterable[Key | Entry]) -> list[Rollback]:
        """Restore the config before each key's latest, or before each row, where there is one."""
        with self.write() as connection:
            return undo.roll_back(connection, keys)

    def withdraw(self, entries: Iterable[Entry]) -> list[Entry]:
        """Stop serving these rows, stored or shipped. Returns those not withdrawn already."""
        with self.write() as connection:
            return undo.take_back(connection, entries, Fate.WITHDRAWN)

    def allow(self, entries: Iterable[Entry]) -> list[Outcome]:
        """Let rolled back or withdrawn rows compete again, starting now."""
        with self.write() as connection:
            return undo.allow(connection, entries)

    def table(
        self,
        device: str | None = None,
        revision: int | None = None,
        *,
        experts: int | None = None,
        ffn: int | None = None,
    ) -> Table:
        """The best configs that match the filters, now or at the snapshot number `revision`."""
        query, columns = _BEST, schema.results.c
        if revision is not None:
            standing = columns.until.is_(None) | (columns.until > revision)
            query = _ENTRIES.where(columns.revision <= revision, standing)
        filters = _given(device_id=device and device_id(device), experts=experts, ffn=ffn)
        with self.read() as connection:
            if revision is not None and not snapshots.has_snapshot(connection, revision):
                raise _no_snapshot(connection, revision)
            devices = _devices(connection, 0, revision)
            if device is not None:
                devices = [d for d in devices if device_id(d.name) == device_id(device)]
            withdrawn = list(_entries(connection, _withdrawn(revision).filter_by(**filters)))
            return Table(_entries(connection, query.filter_by(**filters)), devices, withdrawn)

    def devices(self) -> list[Device]:
        """The devices whose limits were recorded."""
        with self.read() as connection:
            return _devices(connection, 0)

    def check_device(self, name: str) -> None:
        """Raise UnknownDeviceError unless the store or the catalogue knows the device."""
        if find_device(name) is None:
            stored = [*self.device_names(), *(device.name for device in self.devices())]
            if device_id(name) not in map(device_id, stored):
                raise unknown_device(name, stored)

    def device_names(self) -> list[str]:
        """One spelling of each device that has a best config."""
        columns = schema.results.c
        with self.read() as connection:
            ids = connection.scalars(select(columns.device_id).distinct()).all()
            names = (select(columns.device).filter_by(device_id=id_).limit(1) for id_ in ids)
            return sorted(connection.execute(query).scalar_one() for query in names)

    def snapshot_number(self) -> int:
        """A number that grows whenever a best config or a device changes. Cheap to poll."""
        with self.read() as connection:
            return snapshots.snapshot_number(connection)

    revision = snapshot_number  # the first release's name

    def identity(self) -> str:
        """Differs between databases, and changes with a restore."""
        with self.read() as connection:
            return snapshots.current_era(connection).id

    def renumber(self) -> None:
        """Never hand out the next snapshot numbers: the database has gone back, and lost them."""
        with self.write() as connection:
            snapshots.begin_era(connection, restored=True)

    def check_snapshot(self, number: int) -> None:
        """Raise UnknownSnapshotError unless the number is one of this database's snapshots."""
        with self.read() as connection:
            if not snapshots.has_snapshot(connection, number):
                raise _no_snapshot(connection, number)

    @collector_paused()
    def changes_since(self, revision: int) -> Changes:
        """The best configs and devices that changed after a snapshot number; 0 gives all."""
        columns = schema.results.c
        barred = columns.barred_at > revision
        ended = _ENTRIES.where(barred, columns.until == columns.barred_at)
        # Two queries rather than OR, so that each uses its index.
        marked = [select(columns.id).where(one) for one in (barred, columns.allowed_at > revision)]
        with self.read() as connection:
            entries = list(_entries(connection, _BEST.where(columns.revision > revision)))
            number = snapshots.snapshot_number(connection)
            changes = Changes(number, entries, _devices(connection, revision))
            changes.identity = snapshots.current_era(connection).id
            if revision and (gone := {slot_of(row): row for row in _entries(connection, ended)}):
                refilled = set(map(slot_of, entries))
                changes.removed = [row for slot, row in gone.items() if slot not in refilled]
            if any(connection.execute(query.limit(1)).first() for query in marked):
                changes.withdrawn = list(_entries(connection, _withdrawn(None)))
            return changes


def count_outcomes(outcomes: list[Outcome]) -> dict[str, int]:
    return {outcome.value: outcomes.count(outcome) for outcome in Outcome}


def _no_snapshot(connection: Connection, number: int) -> UnknownSnapshotError:
    latest = snapshots.snapshot_number(connection)
    why = f"the latest is {latest}" if number > latest else "a restore or a merge left it behind"
    return UnknownSnapshotError(f"there is no snapshot {number}: {why}")


def _withdrawn(snapshot: int | None) -> Select[*tuple[Any, ...]]:
    columns = schema.results.c
    query = _ENTRIES.where(columns.barred_at > 0, columns.withdrawn).order_by(columns.barred_at)
    query = query.order_by(columns.id)
    if snapshot is None:
        return query.where(columns.allowed_at.is_(None))
    still = columns.allowed_at.is_(None) | (columns.allowed_at > snapshot)
    return query.where(columns.barred_at <= snapshot, still)


def _given(**filters: object) -> dict[str, object]:
    return {name: value for name, value in filters.items() if value is not None}


def _matching_runs(
    shape: Shape | None, device: str | None, target: str | None, routing: str | None
) -> Select[*tuple[Any, ...]]:
    filters = _given(device_id=device and device_id(device), target=target, routing=routing)
    return select(schema.runs).filter_by(**filters, **(encoding.shape_row(shape) if shape else {}))


def _runs(
    connection: Connection, query: Select[*tuple[Any, ...]], shape: Shape | None
) -> Iterator[Run]:
    """The query's runs that are of this shape. SQL cannot tell: no column holds op or variant."""
    found = map(encoding.read_run, connection.execute(query).all())
    return (run for run in found if shape in (None, run.shape))


def _entries(connection: Connection, query: Select[*tuple[Any, ...]]) -> Iterator[Entry]:
    for batch in connection.execute(query.execution_options(yield_per=2000)).partitions():
        yield from map(encoding.read_entry, batch)


def _devices(connection: Connection, after: int, upto: int | None = None) -> list[Device]:
    columns = schema.devices.c
    query = select(schema.devices).where(columns.revision > after).order_by(columns.revision)
    if upto is not None:
        query = query.where(columns.revision <= upto)
    latest = {row.id: encoding.read_device(row.record) for row in connection.execute(query)}
    return list(latest.values())
