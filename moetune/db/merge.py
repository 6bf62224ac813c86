"""Merging databases from several machines."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import Connection, Select, select

from moetune.db import encoding, results, schema
from moetune.db.results import Outcome
from moetune.db.runs import put_run, put_trials
from moetune.db.store import Store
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
    winners = select(*encoding.ENTRY_COLUMNS, columns.rolled_back)
    winners = winners.order_by(columns.revision, columns.id)
    trials = select(schema.trials).order_by(*schema.trials.primary_key)
    # Two transactions are open, and an error must name the database at fault.
    with destination.translated():
        merged.runs += sum(
            put_run(into, run) for run in fetch(select(schema.runs), encoding.read_run)
        )
        merged.trials += put_trials(into, fetch(trials, encoding.read_trial))
        best = fetch(winners.where(columns.until.is_(None)), encoding.read_entry)
        merged.outcomes += results.put(into, best, supersedes)
        past = fetch(winners, lambda row: (encoding.read_entry(row), row.rolled_back))
        merged.history += results.add_history(into, past)
