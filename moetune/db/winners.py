"""Reading every winner that some keys have had."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Select, select

from moetune.db import encoding
from moetune.db.schema import results
from moetune.spec import Config, Entry, Key
from moetune.table.history import Fate, FormerWinner
from moetune.table.verdicts import brief_config

_T = TypeVar("_T")
_BATCH = 500
WINNERS = select(
    *encoding.ENTRY_COLUMNS,
    *results.c["id", "key_id", "digest", "revision", "until"],
    *results.c["rolled_back", "withdrawn", "barred_at", "allowed_at"],
)


class Winner(NamedTuple):
    """A row of the results table: a best config, or a former one."""

    id: int
    key_id: str
    digest: str
    entry: Entry
    is_best: bool
    has_stood: bool  # else it was only ever history here: another database's, or a shipped row
    fate: Fate  # unless it is best
    barred: bool

    @property
    def config(self) -> Config:
        """Equal however its fields at their defaults were written."""
        return brief_config(self.entry.key, self.entry.config)


def batches(items: Iterable[_T]) -> Iterator[list[_T]]:
    rest = iter(items)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def read_winner(row: Any) -> Winner:
    undone = Fate.ROLLED_BACK if row.rolled_back else Fate.REPLACED
    fate = Fate.WITHDRAWN if row.withdrawn else undone
    barred = row.barred_at is not None and row.allowed_at is None
    state = row.until is None, row.revision > 0, fate, barred
    return Winner(row.id, row.key_id, row.digest, encoding.read_entry(row), *state)


def by_key(
    connection: Connection, query: Select[*tuple[Any, ...]]
) -> defaultdict[str, list[Winner]]:
    """The rows of a query on WINNERS, by key id and latest first."""
    found = defaultdict[str, list[Winner]](list)
    for row in connection.execute(query.order_by(results.c.revision.desc(), results.c.id.desc())):
        found[row.key_id].append(read_winner(row))
    return found


def of_key_ids(connection: Connection, key_ids: Iterable[str]) -> defaultdict[str, list[Winner]]:
    found = defaultdict[str, list[Winner]](list)
    for batch in batches(set(key_ids)):
        found.update(by_key(connection, WINNERS.where(results.c.key_id.in_(batch))))
    return found


def of_key(connection: Connection, key: Key) -> list[Winner]:
    return by_key(connection, WINNERS.filter_by(key_id=(name := encoding.key_id(key))))[name]


def barred_configs(winners: Iterable[Winner]) -> set[Config]:
    return {winner.config for winner in winners if winner.barred}


def former(winners: Sequence[Winner]) -> list[FormerWinner]:
    """One key's former winners, each once: a result that was restored has several rows."""
    standing = {winner.digest for winner in winners if winner.is_best}
    once: dict[str, Winner] = {}
    for winner in winners:
        if winner.digest not in standing and (winner.digest not in once or winner.barred):
            once[winner.digest] = winner
    return [FormerWinner(winner.entry, winner.fate, winner.barred) for winner in once.values()]
