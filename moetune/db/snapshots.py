"""Snapshot numbers, each of which means one table for ever.

A copy of a database cannot know which numbers the original went on to hand out. So a backup or a
restore begins an era, whose numbers start far above, and those that it skips are no snapshots.
"""

import secrets
import uuid
from typing import NamedTuple

from sqlalchemy import Connection, func, insert, select

from moetune.db.schema import devices, eras, results

# Random, so that two restores of one backup differ too, whatever their clocks say.
_LEAST_GAP, _GAP_RANGE = 10**9, 10**11
_NUMBERED = (results.c.revision, results.c.barred_at, results.c.allowed_at, devices.c.revision)
_LATEST = select(*(select(func.max(column)).scalar_subquery() for column in _NUMBERED))
_ERA = select(eras.c.id, eras.c.first_snapshot, eras.c.restored)
_ERA = _ERA.order_by(eras.c.first_snapshot.desc()).limit(1)


class Era(NamedTuple):
    id: str  # the database's identity
    first_snapshot: int
    restored: bool  # begun on purpose in this database, so a running service follows it


def current_era(connection: Connection) -> Era:
    row = connection.execute(_ERA).first()
    return Era(*row) if row else Era("", 1, False)


def era_ids(connection: Connection) -> set[str]:
    return set(connection.scalars(select(eras.c.id)))


def snapshot_number(connection: Connection) -> int:
    """Rows are never deleted and writers take turns, so the largest number only grows."""
    return max(number or 0 for number in connection.execute(_LATEST).one())


def next_snapshot(connection: Connection) -> int:
    return max(snapshot_number(connection) + 1, current_era(connection).first_snapshot)


def has_snapshot(connection: Connection, number: int) -> bool:
    if not 0 <= number <= snapshot_number(connection):
        return False
    skipped = select(eras).where(eras.c.previous_snapshot < number, eras.c.first_snapshot > number)
    return connection.execute(skipped).first() is None


def begin_era(connection: Connection, restored: bool, above: int = 0) -> None:
    """Give the database a new identity. Its next snapshot number will be far over `above`."""
    first = max(next_snapshot(connection), above) + _LEAST_GAP + secrets.randbelow(_GAP_RANGE)
    row = {"previous_snapshot": snapshot_number(connection), "first_snapshot": first}
    connection.execute(insert(eras).values(id=uuid.uuid4().hex, restored=restored, **row))
