"""The queue of what runtimes have asked for, and workers' leases on it.

A miss asks that a key be tuned. A revalidation asks that a key's stored row be re-timed under the
asker's toolchain. Both are rows of one table, so they are leased, renewed and released alike.
"""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, insert, select, update

from moetune.db.errors import decoding
from moetune.db.jobs import REVALIDATION, Job, most_requested, round_crowded
from moetune.db.results import batches
from moetune.db.schema import misses
from moetune.db.store import Store
from moetune.errors import InputError, MoetuneError
from moetune.spec import Key, Toolchain, device_id
from moetune.table.query import Answer
from moetune.table.retiming import can_retime
from moetune.table.token_counts import has_close

__all__ = ["Lease", "Miss", "MissQueue", "QueueFullError", "UnknownLeaseError", "has_close"]

MAX_MISSES = 10_000  # for one device, which may have as many revalidations besides
MAX_QUEUED = 50_000  # of each kind, for all devices together
FORGET_AFTER_S = 7 * 86_400
_FIRST_RETRY_S, _LAST_RETRY_S = 60, 86_400
_MAX_NOTED, _STORE_NOTED_AFTER_S = 1000, 1.0

_log = logging.getLogger("moetune.service")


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
    toolchain: Toolchain | None = None  # the asker's, if this is a revalidation


class Lease(NamedTuple):
    """Token counts of one layer, which tune faster together because they share compiles."""

    id: str
    keys: list[Key]
    toolchain: Toolchain | None = None  # the asker's, if these are revalidations


class MissQueue:
    """`is_tuned` says which keys need no work, so a miss ends however its result arrives."""

    def __init__(
        self,
        store: Store,
        is_tuned: Callable[[Key], bool],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.store, self._is_tuned, self._clock = store, is_tuned, clock
        self._noted = Counter[tuple[Key, Toolchain]]()
        self._noting = threading.Lock()

    def add(self, reports: Iterable[tuple[Key, int]]) -> int:
        """Count requests for keys, and return how many keys that was, tuned ones aside.

        New keys that would pass the limit are refused together, with no change.
        """
        untuned = [(key, count) for key, count in reports if not self._is_tuned(key)]
        if not untuned:
            return 0
        with self.store.write() as connection:
            queued = [
                job.key
                for device in {device_id(key.device) for key, _ in untuned}
                for _, job in _read(connection, device, revalidations=False)
            ]
            requests = Counter[Job]()
            for key, count in round_crowded(untuned, queued):
                requests[Job(key)] += count
            return self._count(connection, requests, revalidations=False)

    def add_revalidations(self, reports: Iterable[tuple[Key, Toolchain, int]]) -> int:
        """As `add`, for the keys of rows that were stale under these askers' toolchains."""
        requests = Counter[Job]()
        for key, toolchain, count in reports:
            requests[Job(key, toolchain)] += count
        if not requests:
            return 0
        with self.store.write() as connection:
            return self._count(connection, requests, revalidations=True)

    def note_stale(self, answer: Answer, toolchain: Toolchain | None) -> None:
        """Ask for a revalidation if a lookup's answer is stale. `toolchain` is as the caller gave.

        For the lookup's hot path: it counts in memory, and a thread stores the counts a second
        later. A service that takes no writes should not call it.
        """
        if not (answer.stale and answer.entry and toolchain and toolchain.triton):
            return
        if not can_retime(answer.entry):
            return
        with self._noting:
            if not self._noted:
                timer = threading.Timer(_STORE_NOTED_AFTER_S, self._store_noted)
                timer.daemon = True
                timer.start()
            if len(self._noted) < _MAX_NOTED:
                self._noted[answer.entry.key, toolchain] += 1

    def pending(self, device: str | None = None) -> list[Miss]:
        """The misses that still need work, most requested first."""
        return self._list(device, revalidations=False)

    def revalidations(self, device: str | None = None) -> list[Miss]:
        """Those asked for since a worker last took them, whatever has become of their rows."""
        return [one for one in self._list(device, revalidations=True) if one.requests]

    def lease(
        self,
        device: str,
        worker: str,
        ttl_s: float,
        can_tune: Callable[[Key], bool],
        can_revalidate: Callable[[Key, Toolchain], bool] = lambda key, toolchain: False,
    ) -> Lease | None:
        """Take the device's most requested layer that the worker can do and nobody else is on."""

        def can_do(job: Job) -> bool:
            return can_tune(job.key) and (
                not job.toolchain or can_revalidate(job.key, job.toolchain)
            )

        with self.store.write() as connection:
            now = self._clock()
            queued = self._prune(connection, now, device)
            busy = {job.key.layer for row, job in queued if row.lease_id and row.available_at > now}
            free = {
                job: row.requests
                for row, job in queued
                if row.requests and row.available_at <= now
                if job.key.layer not in busy and can_do(job)
            }
            if not free:
                return None
            jobs = most_requested(free)
            lease = Lease(uuid.uuid4().hex, sorted(job.key for job in jobs), jobs[0].toolchain)
            connection.execute(
                update(misses)
                .where(misses.c.key_id.in_([job.id for job in jobs]))
                .values(lease_id=lease.id, worker=worker, available_at=now + ttl_s)
                .values(attempts=misses.c.attempts + 1)
            )
            return lease

    def renew(self, lease_id: str, ttl_s: float) -> None:
        with self.store.write() as connection:
            change = update(misses).filter_by(lease_id=lease_id)
            if not connection.execute(change.values(available_at=self._clock() + ttl_s)).rowcount:
                raise UnknownLeaseError("this lease has ended, or has passed to another worker")

    def release(
        self,
        lease_id: str,
        error: str | None = None,
        why_blocked: Callable[[Key], str | None] = lambda key: None,
        finished: bool = True,
    ) -> None:
        """End a lease. After an error, what is left of it waits, longer with each attempt.

        So does a key that tuning did not help, as `why_blocked` tells: it would be taken for ever.
        A `finished` revalidation waits too, and until it is asked for again. Otherwise askers with
        two revisions of a kernel would have one row re-timed back and forth.
        """
        with self.store.write() as connection:
            now = self._clock()
            for row in connection.execute(select(misses).filter_by(lease_id=lease_id)).all():
                job = _read_job(row)
                why = error if job.toolchain else error or why_blocked(job.key)
                is_retimed = job.toolchain is not None and finished and not why
                pause_s = min(_FIRST_RETRY_S * 4 ** min(row.attempts - 1, 10), _LAST_RETRY_S)
                connection.execute(
                    update(misses)
                    .filter_by(key_id=row.key_id)
                    .values(lease_id=None, error=why, requests=0 if is_retimed else row.requests)
                    .values(available_at=now + pause_s if why or is_retimed else 0)
                )

    def _store_noted(self) -> None:
        with self._noting:
            noted, self._noted = self._noted, Counter()
        try:
            self.add_revalidations((*asked, count) for asked, count in noted.items())
        except MoetuneError as error:  # the next stale answer asks again
            _log.warning("revalidations not queued", extra={"fields": {"error": str(error)}})

    def _count(
        self, connection: Connection, requests: Mapping[Job, int], revalidations: bool
    ) -> int:
        """Add requests to jobs of one kind, and return how many jobs that was."""
        now = self._clock()
        jobs = {job.id: job for job in requests}
        if _why_full(connection, _new(connection, jobs), revalidations):
            self._prune(connection, now)
        new = _new(connection, jobs)
        if why := _why_full(connection, new, revalidations):
            raise QueueFullError(why)
        if new:
            blank = {"requests": 0, "first_seen_at": now, "available_at": 0.0, "attempts": 0}
            connection.execute(
                insert(misses).values(**blank, last_seen_at=now),
                [
                    {"key_id": job.id, "device_id": device_id(job.key.device), "key": job.to_json()}
                    for job in new
                ],
            )
        connection.execute(
            update(misses)
            .where(misses.c.key_id == bindparam("name"))
            .values(requests=misses.c.requests + bindparam("more"), last_seen_at=now),
            [{"name": job.id, "more": more} for job, more in requests.items()],
        )
        return len(jobs)

    def _list(self, device: str | None, revalidations: bool) -> list[Miss]:
        with self.store.read() as connection:
            found = _read(connection, device, revalidations)
        now = self._clock()
        return [_miss(row, job, now) for row, job in found if not self._is_over(row, job, now)]

    def _is_over(self, row: Any, job: Job, now: float) -> bool:
        is_forgotten: bool = row.last_seen_at < now - FORGET_AFTER_S
        return is_forgotten or (job.toolchain is None and self._is_tuned(job.key))

    def _prune(
        self, connection: Connection, now: float, device: str | None = None
    ) -> list[tuple[Any, Job]]:
        """Delete the jobs that are over, and return the rest, most requested first."""
        rest, over = [], []
        for row, job in _read(connection, device):
            if self._is_over(row, job, now):
                over.append(row.key_id)
            else:
                rest.append((row, job))
        for batch in batches(over):
            connection.execute(delete(misses).where(misses.c.key_id.in_(batch)))
        return rest


def _new(connection: Connection, jobs: Mapping[str, Job]) -> list[Job]:
    ids = select(misses.c.key_id)
    stored = {
        name
        for batch in batches(jobs)
        for name in connection.scalars(ids.where(misses.c.key_id.in_(batch)))
    }
    return [job for name, job in jobs.items() if name not in stored]


def _why_full(connection: Connection, new: Iterable[Job], revalidations: bool) -> str | None:
    added = Counter(device_id(job.key.device) for job in new)
    if not added:
        return None
    query = select(misses.c.device_id, func.count()).where(_of_kind(revalidations))
    stored = connection.execute(query.group_by(misses.c.device_id))
    sizes = added + Counter({row[0]: row[1] for row in stored})
    kind = "revalidation" if revalidations else "miss"
    if any(sizes[device] > MAX_MISSES for device in added):
        return f"the {kind} list is full: its limit is {MAX_MISSES:,} for a device"
    if sizes.total() > MAX_QUEUED:
        return f"the {kind} list is full: its limit is {MAX_QUEUED:,} for all devices"
    return None


def _of_kind(revalidations: bool) -> ColumnElement[bool]:
    is_revalidation = misses.c.key_id.startswith(REVALIDATION)
    return is_revalidation if revalidations else ~is_revalidation


def _read(
    connection: Connection, device: str | None, revalidations: bool | None = None
) -> list[tuple[Any, Job]]:
    """Jobs of one kind or of both, most requested first."""
    query = select(misses).order_by(misses.c.requests.desc(), misses.c.first_seen_at, misses.c.key)
    if device is not None:
        query = query.filter_by(device_id=device_id(device))
    if revalidations is not None:
        query = query.where(_of_kind(revalidations))
    return [(row, _read_job(row)) for row in connection.execute(query)]


@decoding()
def _read_job(row: Any) -> Job:
    return Job.from_json(row.key)


def _miss(row: Any, job: Job, now: float) -> Miss:
    state: Literal["waiting", "leased", "failed"] = "waiting"
    if row.available_at > now and (row.lease_id or row.error):
        state = "leased" if row.lease_id else "failed"
    times = row.first_seen_at, row.last_seen_at
    progress = row.attempts, row.worker, row.error
    return Miss(job.key, row.requests, state, *times, *progress, job.toolchain)
