"""Merging databases from several machines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import Connection, Select, select

from moetune.db import encoding, results, schema, snapshots, undo, winners
from moetune.db.results import Outcome
from moetune.db.runs import put_run, put_trials
from moetune.db.store import Store
from moetune.spec import Entry
from moetune.table.history import Fate
from moetune.table.promotion import supersedes
from moetune.table.toolchains import slot_of
from moetune.table.verdicts import brief_config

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
            # An empty database may be about to take the source's place, where clients hold pins.
            if not snapshots.snapshot_number(into) and (latest := source.snapshot_number()):
                snapshots.begin_era(into, restored=True, above=latest)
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
        best = list(fetch(every.where(columns.until.is_(None)), encoding.read_entry))
        taken_back = _new_bars(into, list(fetch(barred, winners.read_winner)), best)
        # First, so that the source's best configs need not beat what it has undone.
        undo.roll_back(into, taken_back[Fate.ROLLED_BACK])
        for fate, entries in taken_back.items():
            undo.take_back(into, entries, fate, only_standing=True)
        merged.outcomes += results.put(into, best, supersedes)
        merged.history += results.add_history(into, fetch(every, encoding.read_entry))
        for fate, entries in taken_back.items():
            undo.take_back(into, entries[::-1], fate)


def _new_bars(
    into: Connection, barred: Sequence[winners.Winner], best: Sequence[Entry]
) -> dict[Fate, list[Entry]]:
    """A source's barred rows, latest first, but none on whose config `into` has had its say."""
    here = winners.of_key_ids(into, (one.key_id for one in barred))
    standing = {slot_of(entry): entry for entry in best} if barred else {}
    new: dict[Fate, list[Entry]] = {Fate.ROLLED_BACK: [], Fate.WITHDRAWN: []}
    for one in reversed(barred):
        decided = {own.config for own in here[one.key_id] if own.fate is not Fate.REPLACED}
        # The first release let a config return after its rollback.
        now = standing.get(slot_of(one.entry))
        has_returned = now is not None and brief_config(now.key, now.config) == one.config
        if one.config not in decided and not has_returned:
            new[one.fate].append(one.entry)
    return new
