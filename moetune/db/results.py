"""Promoting results to best configs. Each function works inside its caller's write transaction."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import StrEnum

from sqlalchemy import Connection, insert, select, update

from moetune.db import encoding, winners
from moetune.db.schema import devices, results
from moetune.db.snapshots import next_snapshot
from moetune.db.winners import batches
from moetune.spec import Device, Entry, device_id
from moetune.spec.bulk import collector_paused
from moetune.table.history import Fate, Rollback
from moetune.table.promotion import is_in_future
from moetune.table.toolchains import release_of
from moetune.table.verdicts import brief_config, brief_entry

__all__ = ["Outcome", "Rollback", "add_history", "batches", "put", "put_devices"]

Rule = Callable[[Entry, Entry], bool]


class Outcome(StrEnum):
    """What became of an offered entry."""

    ADDED = "added"  # its key had no best config for its Triton release
    PROMOTED = "promoted"  # it replaced the incumbent
    KEPT = "kept"  # things stay as they were: it lost, or its config is barred
    UNCHANGED = "unchanged"  # it is the incumbent


class _Contest:
    """One key's winners, as offered entries change them."""

    def __init__(self, stored: Sequence[winners.Winner]) -> None:
        self.standing = {release_of(one.entry): one for one in stored if one.is_best}
        self._best = {release: one.entry for release, one in self.standing.items()}
        self._barred = winners.barred_configs(stored)
        self._beaten = [one.entry for one in stored if one.fate is Fate.REPLACED]

    def enter(self, entry: Entry, rule: Rule | None) -> Outcome:
        outcome = self._judge(entry, self._best.get(release_of(entry)), rule)
        if outcome in (Outcome.ADDED, Outcome.PROMOTED):
            self._best[release_of(entry)] = entry
            self._beaten.append(entry)
        return outcome

    def _judge(self, entry: Entry, incumbent: Entry | None, rule: Rule | None) -> Outcome:
        if incumbent and (_same_result(entry, incumbent) or _same_untimed(entry, incumbent)):
            return Outcome.UNCHANGED
        if self._barred and (config := brief_config(entry.key, entry.config)) in self._barred:
            # Under a release where the config was left standing, it may be timed anew.
            stands = incumbent and brief_config(incumbent.key, incumbent.config) == config
            if not stands:
                return Outcome.KEPT
        if incumbent is None:
            return Outcome.ADDED
        # One that is already history was beaten, and must not return by a retry.
        if rule is None or (not _is_among(entry, self._beaten) and rule(entry, incumbent)):
            return Outcome.PROMOTED
        return Outcome.KEPT


@collector_paused()
def put(
    connection: Connection, entries: Iterable[Entry], rule: Rule | None, snapshot: int | None = None
) -> list[Outcome]:
    """Make each entry best if `rule(entry, incumbent)` says so, or always if there is no rule.

    A config that was rolled back or withdrawn stays out either way.
    """
    snapshot = snapshot or next_snapshot(connection)
    batched = batches(map(_with_true_date, entries))
    return [outcome for batch in batched for outcome in _put(connection, batch, rule, snapshot)]


def _with_true_date(entry: Entry) -> Entry:
    """An engine's file is written again from its latest import, which no date may fake."""
    if entry.key.hidden is None and is_in_future(entry):
        return replace(entry, created_at=time.time())
    return entry


def _put(
    connection: Connection, entries: Sequence[Entry], rule: Rule | None, snapshot: int
) -> list[Outcome]:
    offered = [encoding.entry_row(entry) for entry in entries]
    stored = winners.of_key_ids(connection, (row["key_id"] for row in offered))
    contests = {row["key_id"]: _Contest(stored[row["key_id"]]) for row in offered}

    outcomes, promoted = [], []
    for entry, row in zip(entries, offered, strict=True):
        outcomes.append(contests[row["key_id"]].enter(entry, rule))
        if outcomes[-1] in (Outcome.ADDED, Outcome.PROMOTED):
            promoted.append(row)

    last = {(row["key_id"], row["triton_release"]): row for row in promoted}
    replaced = [one.id for key, release in last if (one := contests[key].standing.get(release))]
    if replaced:
        connection.execute(update(results).where(results.c.id.in_(replaced)).values(until=snapshot))
    for row in promoted:
        until = None if last[row["key_id"], row["triton_release"]] is row else snapshot
        row.update(revision=snapshot, until=until, rolled_back=False)
    if promoted:
        connection.execute(insert(results), promoted)
    return outcomes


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


def add_history(connection: Connection, past: Iterable[Entry]) -> int:
    """Keep another database's winners, oldest first, behind this one's. Counts the new ones."""
    added = 0
    for batch in batches(past):
        offered = [encoding.entry_row(entry) for entry in batch]
        known = winners.of_key_ids(connection, (row["key_id"] for row in offered))
        new = {
            _digest(entry): row | {"rolled_back": False, "revision": 0, "until": 0}
            for entry, row in zip(batch, offered, strict=True)
            if not _is_among(entry, (one.entry for one in known[row["key_id"]]))
        }
        if new:
            connection.execute(insert(results), list(new.values()))
        added += len(new)
    return added


def put_devices(connection: Connection, offered: Iterable[Device], overwrite: bool) -> None:
    """Record devices' limits; those already known change only with `overwrite`."""
    for device in offered:
        name, record = device_id(device.name), encoding.device_text(device)
        latest = select(devices.c.record).filter_by(id=name).order_by(devices.c.revision.desc())
        known = connection.scalar(latest.limit(1))
        if known is None or (overwrite and known != record):
            snapshot = next_snapshot(connection)
            connection.execute(insert(devices).values(id=name, record=record, revision=snapshot))
