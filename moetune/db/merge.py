"""Merging databases from several machines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import Connection, Select, select

from moetune.db import encoding, results, schema, undo, winners
from moetune.db.results import Outcome
from moetune.db.runs import put_run, put_trials
from moetune.db.store import Store
from moetune.table.history import Fate
from moetune.table.promotion import supersedes

_T = TypeVar("_T")


@dataclass
class Merged:
    """What was new to the destination."""

    runs: int = 0
    trials: int = 0
    history: int = 0
    outcomes: list[Outcome] = field(default_factory=list)  # of the sources' best configs


def merge(destination: Store, sources: Iterable[Store]) -> Merged:
    """Copy runs, trials and history, and promote the sources' best configs by the usual rule.

    What a source rolled back or withdrew is taken back here too, unless it was allowed here.
    It is one transaction, and merging the same sources again changes nothing.
    """
    merged = Merged()
    with destination.write() as into:
        for source in sources:
            results.put_devices(into, source.devices(), overwrite=False)
            with source.read() as reading:
                _copy(source, reading, destination, into, merged)
    return merged


def _copy(
    source: Store, reading: Connection, destination: Store, into: Connection, merged: Merged
) -> None:
    def fetch(query: Select[*tuple[Any, ...]], read: Callable[[Any], _T]) -> Iterator[_T]:
        with source.translated():
            yield from map(read, reading.execute(query.execution_options(yield_per=2000)))

    columns = schema.results.c
    every = winners.WINNERS.order_by(columns.revision, columns.id)
    barred = every.where(columns.barred_at.is_not(None), columns.allowed_at.is_(None))
    trials = select(schema.trials).order_by(*schema.trials.primary_key)
    # Two transactions are open, and an error must name the database at fault.
    with destination.translated():
        merged.runs += sum(
            put_run(into, run) for run in fetch(select(schema.runs), encoding.read_run)
        )
        merged.trials += put_trials(into, fetch(trials, encoding.read_trial))
        _take_back(into, list(fetch(barred, winners.read_winner)))
        best = fetch(every.where(columns.until.is_(None)), encoding.read_entry)
        merged.outcomes += results.put(into, best, supersedes)
        merged.history += results.add_history(into, fetch(every, encoding.read_entry))


def _take_back(into: Connection, barred: Sequence[winners.Winner]) -> None:
    here = winners.of_key_ids(into, (one.key_id for one in barred))
    new = [
        one
        for one in barred
        if not any(
            own.config == one.config and own.fate is not Fate.REPLACED for own in here[one.key_id]
        )
    ]
    undone = [one.entry for one in reversed(new) if one.fate is Fate.ROLLED_BACK]
    undo.roll_back(into, undone)
    undo.take_back(into, undone, Fate.ROLLED_BACK)  # those that have no earlier config here
    undo.take_back(into, [one.entry for one in new if one.fate is Fate.WITHDRAWN], Fate.WITHDRAWN)
