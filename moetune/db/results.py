"""Changes to the best configs. Each function works inside its caller's write transaction."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Select, func, insert, select, update

from moetune.db import encoding
from moetune.db.schema import devices, results
from moetune.spec import Device, Entry, Key, device_id
from moetune.spec.bulk import collector_paused
from moetune.table.verdicts import brief_config, brief_entry

_T = TypeVar("_T")
_BATCH = 500


class Outcome(StrEnum):
    """What became of an offered entry."""

    ADDED = "added"  # its key had no best config
    PROMOTED = "promoted"  # it replaced the incumbent
    KEPT = "kept"  # the incumbent stays
    UNCHANGED = "unchanged"  # it is the incumbent


class Rollback(NamedTuple):
    undone: Entry
    restored: Entry


def batches(items: Iterable[_T]) -> Iterator[list[_T]]:
    rest = iter(items)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def snapshot_number(connection: Connection) -> int:
    """Rows are never deleted and writers take turns, so the largest number only grows."""
    latest = [select(func.max(t.c.revision)).scalar_subquery() for t in (results, devices)]
    return max(number or 0 for number in connection.execute(select(*latest)).one())


@collector_paused()
def put(
    connection: Connection,
    entries: Iterable[Entry],
    rule: Callable[[Entry, Entry], bool] | None,
) -> list[Outcome]:
    """Make each entry best if `rule(entry, incumbent)` says so, or always if there is no rule."""
    snapshot = snapshot_number(connection) + 1
    return [
        outcome for batch in batches(entries) for outcome in _put(connection, batch, rule, snapshot)
    ]


def _put(
    connection: Connection,
    entries: Sequence[Entry],
    rule: Callable[[Entry, Entry], bool] | None,
    snapshot: int,
) -> list[Outcome]:
    offered = [encoding.entry_row(entry) for entry in entries]
    stored = connection.execute(_of_keys(row["key_id"] for row in offered)).all()
    standing = {row.key_id: row for row in stored if row.until is None}
    best = {key: encoding.read_entry(row) for key, row in standing.items()}
    winners_so_far = _by_key(stored)

    outcomes, winners = [], []
    for entry, row in zip(entries, offered, strict=True):
        incumbent, past = best.get(row["key_id"]), winners_so_far[row["key_id"]]
        if incumbent is None:
            outcome = Outcome.ADDED
        elif _same_result(entry, incumbent) or _same_untimed(entry, incumbent):
            outcome = Outcome.UNCHANGED
        # One that is already history was beaten or rolled back, and must not return by a retry.
        elif rule is None or (not _is_among(entry, past) and rule(entry, incumbent)):
            outcome = Outcome.PROMOTED
        else:
            outcome = Outcome.KEPT
        if outcome in (Outcome.ADDED, Outcome.PROMOTED):
            best[row["key_id"]] = entry
            past.append(entry)
            winners.append(row)
        outcomes.append(outcome)

    last = {row["key_id"]: row for row in winners}
    if replaced := [standing[key].id for key in last if key in standing]:
        connection.execute(update(results).where(results.c.id.in_(replaced)).values(until=snapshot))
    for row in winners:
        until = None if last[row["key_id"]] is row else snapshot
        row.update(revision=snapshot, until=until, rolled_back=False)
    if winners:
        connection.execute(insert(results), winners)
    return outcomes


def _by_key(stored: Iterable[Any]) -> defaultdict[str, list[Entry]]:
    entries = defaultdict[str, list[Entry]](list)
    for row in stored:
        entries[row.key_id].append(encoding.read_entry(row))
    return entries


def _same_result(one: Entry, other: Entry) -> bool:
    """Whether two rows of a key differ at most in how they spell the device and the configs."""
    if (one.created_at, one.latency_us) != (other.created_at, other.latency_us):
        return False
    return _digest(one) == _digest(other)


def _digest(entry: Entry) -> str:
    return str(encoding.entry_row(brief_entry(entry))["digest"])


def _is_among(entry: Entry, others: Iterable[Entry]) -> bool:
    return any(_same_result(entry, other) for other in others)


def _same_untimed(entry: Entry, incumbent: Entry) -> bool:
    """The same table imported on another day."""
    if entry.latency_us is not None:
        return False
    redated = replace(entry, key=incumbent.key, created_at=incumbent.created_at)
    return brief_entry(redated) == brief_entry(incumbent)


def _of_keys(key_ids: Iterable[str]) -> Select[*tuple[Any, ...]]:
    """Every row of these keys, latest first."""
    c = results.c
    query = select(*encoding.ENTRY_COLUMNS, c.id, c.key_id, c.digest, c.until, c.rolled_back)
    return query.where(c.key_id.in_(set(key_ids))).order_by(c.revision.desc(), c.id.desc())


def histories(connection: Connection, keys: Iterable[Key]) -> Iterator[list[Entry]]:
    for key_ids in batches(map(encoding.key_id, keys)):
        winners: dict[str, dict[str, Any]] = {key_id: {} for key_id in key_ids}
        for row in connection.execute(_of_keys(key_ids)):
            winners[row.key_id][row.digest] = row  # a restored winner has two rows
        for key_id in key_ids:
            yield [encoding.read_entry(row) for row in list(winners[key_id].values())[1:]]


def add_history(connection: Connection, past: Iterable[tuple[Entry, bool]]) -> int:
    """Keep another database's winners behind this one's. Returns how many are new.

    `past` holds them oldest first, each with whether it was rolled back.
    """
    added = 0
    for batch in batches(past):
        offered = [encoding.entry_row(entry) for entry, _ in batch]
        known = _by_key(connection.execute(_of_keys(row["key_id"] for row in offered)))
        new = {
            _digest(entry): row | {"rolled_back": undone, "revision": 0, "until": 0}
            for (entry, undone), row in zip(batch, offered, strict=True)
            if not _is_among(entry, known[row["key_id"]])
        }
        if new:
            connection.execute(insert(results), list(new.values()))
        added += len(new)
    return added


def roll_back(connection: Connection, keys: Iterable[Key]) -> list[Rollback]:
    """Restore each key's last winner with another config, where there is one."""
    done = []
    for key_id in dict.fromkeys(map(encoding.key_id, keys)):
        found = connection.execute(_of_keys([key_id]).filter_by(rolled_back=False)).all()
        entries = [encoding.read_entry(row) for row in found]
        configs = [brief_config(entry.key, entry.config) for entry in entries]
        others = [index for index, config in enumerate(configs) if config != configs[0]]
        if others:
            ids = [row.id for row in found[: others[0]]]
            connection.execute(
                update(results).where(results.c.id.in_(ids)).values(rolled_back=True)
            )
            done.append(Rollback(entries[0], entries[others[0]]))
    put(connection, [rollback.restored for rollback in done], None)
    return done


def put_devices(connection: Connection, offered: Iterable[Device], overwrite: bool) -> None:
    """Record devices' limits; those already known change only with `overwrite`."""
    for device in offered:
        name, record = device_id(device.name), encoding.device_text(device)
        latest = select(devices.c.record).filter_by(id=name).order_by(devices.c.revision.desc())
        known = connection.scalar(latest.limit(1))
        if known is None or (overwrite and known != record):
            snapshot = snapshot_number(connection) + 1
            connection.execute(insert(devices).values(id=name, record=record, revision=snapshot))
