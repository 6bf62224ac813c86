"""The queue of untuned shapes that runtimes have met, and workers' leases on it."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Select, bindparam, delete, insert, select, update

from moetune.db.database import Database
from moetune.db.encoding import key_id
from moetune.db.errors import decoding
from moetune.db.results import batches
from moetune.db.schema import misses
from moetune.errors import InputError
from moetune.spec import DEFAULT_TOKENS, Key, device_id

MAX_MISSES = 10_000
FORGET_AFTER_S = 7 * 86_400
# Prefill brings every token count there is, and counts this close share their best config.
SAME_TOKENS_RATIO = 1.1
_FIRST_RETRY_S, _LAST_RETRY_S = 60, 86_400


class QueueFullError(InputError):
    """The miss list has reached its limit."""


class UnknownLeaseError(InputError):
    """A lease that has ended, or has passed to another worker."""


class Miss(NamedTuple):
    key: Key
    requests: int
    state: Literal["waiting", "leased", "failed"]
    first_seen_at: float
    last_seen_at: float
    attempts: int
    worker: str | None
    error: str | None


class Lease(NamedTuple):
    """Token counts of one layer, which tune faster together because they share compiles."""

    id: str
    keys: list[Key]


def has_close(tokens: int, others: Iterable[int]) -> bool:
    return any(max(tokens, other) <= SAME_TOKENS_RATIO * min(tokens, other) for other in others)


class MissQueue:
    """`is_tuned` says which keys need no work, so a miss ends however its result arrives."""

    def __init__(
        self,
        database: Database,
        is_tuned: Callable[[Key], bool],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._database, self._is_tuned, self._clock = database, is_tuned, clock

    def add(self, reports: Iterable[tuple[Key, int]]) -> int:
        """Count requests for keys, and return how many keys that was, tuned ones aside.

        New keys that would pass the limit are refused together, with no change.
        """
        keys, requests = {}, Counter[str]()
        for key, count in reports:
            if not self._is_tuned(key):
                keys[name := key_id(key)] = key
                requests[name] += count
        if not keys:
            return 0
        with self._database.write() as connection:
            now = self._clock()
            stored = set(connection.scalars(select(misses.c.key_id)))
            if len(stored | set(keys)) > MAX_MISSES:
                stored = {row.key_id for row, _ in self._prune(connection, now)}
            if len(stored | set(keys)) > MAX_MISSES:
                raise QueueFullError(f"the miss list is full: its limit is {MAX_MISSES:,}")
            blank = {"requests": 0, "first_seen_at": now, "available_at": 0.0, "attempts": 0}
            new = [
                {"key_id": name, "device_id": device_id(key.device), "key": json.dumps(key)}
                for name, key in keys.items()
                if name not in stored
            ]
            if new:
                connection.execute(insert(misses).values(**blank, last_seen_at=now), new)
            connection.execute(
                update(misses)
                .where(misses.c.key_id == bindparam("name"))
                .values(requests=misses.c.requests + bindparam("more"), last_seen_at=now),
                [{"name": name, "more": more} for name, more in requests.items()],
            )
        return len(keys)

    def pending(self, device: str | None = None) -> list[Miss]:
        """The misses that still need work, most requested first."""
        with self._database.read() as connection:
            found = [(row, _read_key(row)) for row in connection.execute(_ranked(device))]
        now = self._clock()
        return [_miss(row, key, now) for row, key in found if not self._is_over(row, key, now)]

    def lease(
        self, device: str, worker: str, ttl_s: float, can_tune: Callable[[Key], bool]
    ) -> Lease | None:
        """Take the device's most requested layer that `can_tune` and that nobody is tuning."""
        with self._database.write() as connection:
            now = self._clock()
            queued = self._prune(connection, now, device)
            busy = {key.layer for row, key in queued if row.lease_id and row.available_at > now}
            free = [
                (row, key)
                for row, key in queued
                if row.available_at <= now and key.layer not in busy and can_tune(key)
            ]
            if not free:
                return None
            demand = Counter[Key]()
            for row, key in free:
                demand[key.layer] += row.requests
            [(layer, _)] = demand.most_common(1)
            taken: dict[int, Key] = {}
            for _, key in free:
                has_room = len(taken) < len(DEFAULT_TOKENS)
                if has_room and key.layer == layer and not has_close(key.tokens, taken):
                    taken[key.tokens] = key
            lease = Lease(uuid.uuid4().hex, sorted(taken.values()))
            connection.execute(
                update(misses)
                .where(misses.c.key_id.in_([key_id(key) for key in lease.keys]))
                .values(lease_id=lease.id, worker=worker, available_at=now + ttl_s)
                .values(attempts=misses.c.attempts + 1)
            )
            return lease

    def renew(self, lease_id: str, ttl_s: float) -> None:
        with self._database.write() as connection:
            change = update(misses).filter_by(lease_id=lease_id)
            if not connection.execute(change.values(available_at=self._clock() + ttl_s)).rowcount:
                raise UnknownLeaseError("this lease has ended, or has passed to another worker")

    def release(
        self,
        lease_id: str,
        error: str | None = None,
        why_blocked: Callable[[Key], str | None] = lambda key: None,
    ) -> None:
        """End a lease. After an error, what is left of it waits, longer with each attempt.

        So does a key that tuning did not help, as `why_blocked` tells: it would be taken for ever.
        """
        with self._database.write() as connection:
            now = self._clock()
            for row in connection.execute(select(misses).filter_by(lease_id=lease_id)).all():
                why = error or why_blocked(_read_key(row))
                pause_s = min(_FIRST_RETRY_S * 4 ** min(row.attempts - 1, 10), _LAST_RETRY_S)
                connection.execute(
                    update(misses)
                    .filter_by(key_id=row.key_id)
                    .values(lease_id=None, error=why, available_at=now + pause_s if why else 0)
                )

    def _is_over(self, row: Any, key: Key, now: float) -> bool:
        return row.last_seen_at < now - FORGET_AFTER_S or self._is_tuned(key)

    def _prune(
        self, connection: Connection, now: float, device: str | None = None
    ) -> list[tuple[Any, Key]]:
        """Delete the misses that are over, and return the rest, most requested first."""
        rest, over = [], []
        for row in connection.execute(_ranked(device)).all():
            key = _read_key(row)
            if self._is_over(row, key, now):
                over.append(row.key_id)
            else:
                rest.append((row, key))
        for batch in batches(over):
            connection.execute(delete(misses).where(misses.c.key_id.in_(batch)))
        return rest


def _ranked(device: str | None) -> Select[*tuple[Any, ...]]:
    query = select(misses).order_by(misses.c.requests.desc(), misses.c.first_seen_at, misses.c.key)
    return query if device is None else query.filter_by(device_id=device_id(device))


@decoding()
def _read_key(row: Any) -> Key:
    return Key(*json.loads(row.key))


def _miss(row: Any, key: Key, now: float) -> Miss:
    state: Literal["waiting", "leased", "failed"] = "waiting"
    if row.available_at > now:
        state = "leased" if row.lease_id else "failed"
    times = row.first_seen_at, row.last_seen_at
    return Miss(key, row.requests, state, *times, row.attempts, row.worker, row.error)
