"""`moetune diff` and `merge`, and the list of all the commands that look after a store."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.backup import backup, restore
from moetune.cli.filters import Selection, change_record, print_changes
from moetune.cli.options import Db, DeviceName, Json, Op, Target
from moetune.cli.output import print_json, say
from moetune.cli.shape import PartialShape
from moetune.cli.stores import AnyStore, DbOrService, existing_store
from moetune.cli.undo import allow, rollback, withdraw
from moetune.errors import InputError
from moetune.formats.records import entry_to_record
from moetune.formats.tables import is_database, read_table
from moetune.spec import Entry, Key
from moetune.table import Table
from moetune.table.toolchains import release_of
from moetune.table.verdicts import brief_config

_Pair = tuple[Entry | None, Entry | None]


def diff(
    old: Annotated[
        str | None, typer.Argument(help="A table file, a database or a service's URL.")
    ] = None,
    new: Annotated[str | None, typer.Argument(help="Another. Default: the store.")] = None,
    device: DeviceName = None,
    target: Target = None,
    db: DbOrService = None,
    as_json: Json = False,
    op: Op = None,
) -> None:
    """Show which configs differ between two tables, databases or services.

    With no argument, compare each best config in the store with the one that it replaced.
    """
    selection = Selection(PartialShape(), device, target, op=op)
    if old is None:
        with existing_store(db) as store:
            pairs = list(_with_predecessors(store, selection))
    else:
        tables = _read(old), _stored(db) if new is None else _read(new)
        if device is not None and not tables[0].for_device(device).entries:
            tables[1].check_device(device)
        pairs = list(_paired(*(_by_key(table, selection) for table in tables)))
    differing = [(a, b) for a, b in pairs if not (a and b and _same_config(a, b))]
    same = len(pairs) - len(differing)
    if as_json:
        print_json(
            {
                "added": [entry_to_record(b) for a, b in differing if b and not a],
                "removed": [entry_to_record(a) for a, b in differing if a and not b],
                "changed": [change_record(a, b) for a, b in differing if a and b],
                "unchanged": same,
            }
        )
        return
    if differing:
        print_changes(differing)
    say(f"{len(differing):,} rows differ; {same:,} have the same config")


def _same_config(one: Entry, other: Entry) -> bool:
    if one.config == other.config:
        return True
    return brief_config(one.key, one.config) == brief_config(other.key, other.config)


def _with_predecessors(store: AnyStore, selection: Selection) -> Iterator[_Pair]:
    best = selection.read(store)
    past = defaultdict[Key, list[Entry]](list)
    for winner in selection.read_history(store):
        past[winner.entry.key.identity].append(winner.entry)
    standing = {(entry.key.identity, release_of(entry)) for entry in best}
    for entry in best:
        key = entry.key.identity
        # A former winner of another release came before that release's own row, if it has one.
        before = (
            row
            for row in past[key]
            if release_of(row) == release_of(entry) or (key, release_of(row)) not in standing
        )
        yield next((row for row in before if not _same_config(row, entry)), entry), entry


def _by_key(table: Table, selection: Selection) -> dict[Key, dict[str, Entry]]:
    """Each key's rows, by Triton release."""
    if selection.device is not None:
        table = table.for_device(selection.device)
    rows = defaultdict[Key, dict[str, Entry]](dict)
    for entry in filter(selection.has_row, table.entries):
        rows[entry.key.identity][release_of(entry)] = entry
    return rows


def _paired(
    before: dict[Key, dict[str, Entry]], after: dict[Key, dict[str, Entry]]
) -> Iterator[_Pair]:
    for key in {**after, **before}:
        old, new = before.get(key, {}), after.get(key, {})
        if len(old) == len(new) == 1:  # all callers get these, whatever their Triton
            yield from zip(old.values(), new.values(), strict=True)
        else:
            yield from ((old.get(release), new.get(release)) for release in {**old, **new})


def _stored(location: str | None, upgrade: bool = True) -> Table:
    with existing_store(location, upgrade=upgrade) as store:
        return store.table()


def _read(location: str) -> Table:
    in_store = "://" in location or is_database(Path(location))
    return _stored(location, upgrade=False) if in_store else read_table(location)


def merge(
    sources: Annotated[list[str], typer.Argument(metavar="PATH|URL...", help="Other databases.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add other databases' runs, trials, history and better configs to the store."""
    from moetune.db import merge as merging
    from moetune.db.store import Store, count_outcomes

    with ExitStack() as stack:
        opened = [stack.enter_context(Store(one, False, upgrade=False)) for one in sources]
        for source in opened:
            if not source.exists:
                raise InputError(f"there is no database at {source.name}")
        merged = merging.merge(stack.enter_context(Store(db)), opened)
    new = {"runs": merged.runs, "trials": merged.trials, "history": merged.history}
    rows = count_outcomes(merged.outcomes)
    if as_json:
        print_json({**new, "rows": rows})
        return
    say(f"new: {merged.runs:,} runs, {merged.trials:,} trials, {merged.history:,} former winners")
    say("rows: " + ", ".join(f"{count:,} {outcome}" for outcome, count in rows.items()))


def register(app: typer.Typer) -> None:
    for command in (diff, rollback, withdraw, allow, merge, backup, restore):
        app.command()(command)
