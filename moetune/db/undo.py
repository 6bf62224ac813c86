"""Taking configs back, and allowing them again, inside the caller's write transaction.

A config that is rolled back or withdrawn is barred for its key: nothing promotes it until it is
allowed.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, func, insert, update

from moetune.db import encoding, winners
from moetune.db.results import Outcome, put
from moetune.db.schema import results
from moetune.db.snapshots import next_snapshot
from moetune.db.winners import Winner, batches
from moetune.spec import Entry, Key
from moetune.table.history import Fate, Rollback
from moetune.table.promotion import supersedes
from moetune.table.toolchains import release_of, rows_for
from moetune.table.verdicts import brief_config


def roll_back(connection: Connection, chosen: Iterable[Key | Entry]) -> list[Rollback]:
    """Give back what callers had before, where they had another config.

    An entry means that row alone, if it still stands. A key means its latest best config, under
    each release where that stands.
    """
    snapshot, done = next_snapshot(connection), []
    for one in dict.fromkeys(one.identity if isinstance(one, Key) else one for one in chosen):
        stored = winners.of_key(connection, one if isinstance(one, Key) else one.key)
        best = [winner for winner in stored if winner.is_best]
        if isinstance(one, Key):
            rows = [winner for winner in best if winner.config == best[0].config]
        else:
            rows = _like(one, best)
        for row in reversed(rows):
            if rollback := _roll_back(connection, row, snapshot):
                done.append(rollback)
    return done


def _roll_back(connection: Connection, row: Winner, snapshot: int) -> Rollback | None:
    stored = winners.of_key(connection, row.entry.key)
    release, unwanted = release_of(row.entry), {row.config, *winners.barred_configs(stored)}
    earlier = stored[stored.index(row) + 1 :]
    candidates = [one.entry for one in earlier if one.config not in unwanted]
    own = [entry for entry in candidates if release_of(entry) == release]
    others = [one.entry for one in stored if one.is_best and one != row]
    if not candidates:
        return None
    # Before a release's first row, its callers were served another release's.
    served = [] if own else rows_for(others, row.entry.toolchain.triton)
    restored = (own or served or candidates)[0]
    if brief_config(restored.key, restored.config) == row.config:
        return None
    since = [one for one in stored if release_of(one.entry) == release and not one.barred]
    undone = [one.id for one in since if one.config == row.config]
    _bar(connection, undone, Fate.ROLLED_BACK, snapshot)
    put(connection, [restored], None, snapshot)
    return Rollback(row.entry, restored)


def take_back(
    connection: Connection, entries: Iterable[Entry], fate: Fate, only_standing: bool = False
) -> list[Entry]:
    """Stop serving these rows' configs, and bar them. Returns those for which that is news.

    A row that does not stand here, such as a shipped one, goes straight into the history,
    unless `only_standing`.
    """
    snapshot, done = next_snapshot(connection), []
    for batch in batches(dict.fromkeys(entries)):
        stored = winners.of_key_ids(connection, (encoding.key_id(entry.key) for entry in batch))
        ended, absent = [], []
        for entry in batch:
            row = encoding.entry_row(entry)
            same = _like(entry, stored[row["key_id"]])
            if standing := [one.id for one in same if one.is_best]:
                ended += standing
            elif only_standing or any(_is_barred_as(one, fate) for one in same):
                continue
            else:
                absent.append(row | _marks(fate, snapshot) | {"revision": 0, "until": 0})
            done.append(entry)
        _bar(connection, ended, fate, snapshot)
        if absent:
            connection.execute(insert(results), absent)
    return done


def allow(connection: Connection, entries: Iterable[Entry]) -> list[Outcome]:
    """Lift the bar on these rows' configs, and offer the rows again under the promotion rule."""
    snapshot, outcomes = next_snapshot(connection), []
    for entry in entries:
        stored = winners.of_key(connection, entry.key)
        config = brief_config(entry.key, entry.config)
        lifted = [one for one in stored if one.barred and one.config == config]
        change = update(results).where(results.c.id.in_([one.id for one in lifted]))
        connection.execute(change.values(allowed_at=snapshot))
        # The stored row is offered, not the caller's. One that never stood here stays history.
        past = [one.entry for one in _like(entry, stored) if one.has_stood and not one.is_best]
        outcomes += put(connection, past[:1], supersedes, snapshot) or [Outcome.KEPT]
    return outcomes


def _like(entry: Entry, stored: Iterable[Winner]) -> list[Winner]:
    """Those with the entry's config, under its Triton release."""
    wanted = release_of(entry), brief_config(entry.key, entry.config)
    return [one for one in stored if (release_of(one.entry), one.config) == wanted]


def _is_barred_as(winner: Winner, fate: Fate) -> bool:
    """A withdrawal goes further than a rollback: it also keeps a shipped row out."""
    return winner.barred and winner.fate in (fate, Fate.WITHDRAWN)


def _marks(fate: Fate, snapshot: int) -> dict[str, object]:
    withdrawn = fate is Fate.WITHDRAWN
    return {"rolled_back": not withdrawn, "withdrawn": withdrawn, "barred_at": snapshot}


def _bar(connection: Connection, ids: Sequence[int], fate: Fate, snapshot: int) -> None:
    # A row is barred once at most, or earlier snapshots would change.
    change = update(results).where(results.c.id.in_(ids), results.c.barred_at.is_(None))
    until = func.coalesce(results.c.until, snapshot)
    connection.execute(change.values(until=until, **_marks(fate, snapshot)))
