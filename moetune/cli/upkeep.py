"""`moetune diff`, `rollback` and `merge`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moetune.cli.filters import Selection, TokenFilter, print_changes
from moetune.cli.options import Db, DeviceName, Json, Layout, Op, Routing, Target
from moetune.cli.output import note, print_json, say
from moetune.cli.shape import PartialShape, with_shape
from moetune.errors import InputError
from moetune.formats.records import entry_to_record
from moetune.formats.tables import is_database, read_table
from moetune.spec import Entry, Key
from moetune.table import Table

if TYPE_CHECKING:
    from moetune.db.store import Store

_Pair = tuple[Entry | None, Entry | None]


def diff(
    old: Annotated[str | None, typer.Argument(help="A table file or a database.")] = None,
    new: Annotated[str | None, typer.Argument(help="Another. Default: the store.")] = None,
    device: DeviceName = None,
    target: Target = None,
    db: Db = None,
    as_json: Json = False,
    op: Op = None,
) -> None:
    """Show which configs differ between two tables or databases.

    With no argument, compare each best config in the store with the one that it replaced.
    """
    selection = Selection(PartialShape(), device, target, op=op)
    pairs: list[_Pair] = []
    if old is None:
        with _existing(db) as store:
            best = selection.read(store)
            for entry, past in zip(best, store.histories(e.key for e in best), strict=True):
                pairs.append((next((p for p in past if p.config != entry.config), entry), entry))
    else:
        tables = _read(old), _stored(db) if new is None else _read(new)
        if device is not None and not tables[0].for_device(device).entries:
            tables[1].check_device(device)
        before, after = (_by_key(table, selection) for table in tables)
        pairs = [(before.get(key), after.get(key)) for key in {**after, **before}]
    differing = [(a, b) for a, b in pairs if not (a and b and a.config == b.config)]
    same = len(pairs) - len(differing)
    if as_json:
        print_json(
            {
                "added": [entry_to_record(b) for a, b in differing if b and not a],
                "removed": [entry_to_record(a) for a, b in differing if a and not b],
                "changed": [_change(a, b) for a, b in differing if a and b],
                "unchanged": same,
            }
        )
        return
    if differing:
        print_changes(differing)
    say(f"{len(differing):,} rows differ; {same:,} have the same config")


@with_shape
def rollback(
    shape: PartialShape,
    tokens: TokenFilter = None,
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Only this run's winners.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every row.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Give the chosen rows their previous config back. The undone one stays in the history."""
    selection = Selection(shape, device, target, routing, tokens, op, layout)
    if not (selection.narrows or run or everything):
        raise InputError("say what to roll back: a shape, --tokens, --device, --run ID, or --all")
    with _existing(db) as store:
        chosen = [entry for entry in selection.read(store) if run in (None, entry.run_id)]
        if not chosen:
            raise InputError("nothing to roll back: no best config has the values given")
        done = store.rollback(entry.key for entry in chosen)
    if not done:
        raise InputError("nothing to roll back: the chosen rows have no earlier config")
    if left := len(chosen) - len(done):
        note(f"{left:,} rows have no earlier config, and stay as they are")
    if as_json:
        print_json({"rolled_back": [_change(*pair) for pair in done], "unchanged": left})
    else:
        print_changes(done)


def merge(
    sources: Annotated[list[str], typer.Argument(metavar="PATH|URL...", help="Other databases.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add other databases' runs, trials, history and better configs to the store."""
    from moetune.db import merge as merging
    from moetune.db.store import Store, count_outcomes

    with ExitStack() as stack:
        opened = [stack.enter_context(_existing(source)) for source in sources]
        merged = merging.merge(stack.enter_context(Store(db)), opened)
    new = {"runs": merged.runs, "trials": merged.trials, "history": merged.history}
    rows = count_outcomes(merged.outcomes)
    if as_json:
        print_json({**new, "rows": rows})
        return
    say(f"new: {merged.runs:,} runs, {merged.trials:,} trials, {merged.history:,} former winners")
    say("rows: " + ", ".join(f"{count:,} {outcome}" for outcome, count in rows.items()))


def _existing(location: str | None) -> "Store":
    from moetune.db.store import Store

    store = Store(location, create=False)
    if not store.exists:
        store.close()
        raise InputError(f"there is no database at {store.name}")
    return store


def _stored(location: str | None) -> Table:
    with _existing(location) as store:
        return store.table()


def _read(location: str) -> Table:
    in_store = "://" in location or is_database(Path(location))
    return _stored(location) if in_store else read_table(location)


def _by_key(table: Table, selection: Selection) -> dict[Key, Entry]:
    if selection.device is not None:
        table = table.for_device(selection.device)
    return {entry.key.identity: entry for entry in table.entries if selection.has(entry.key)}


def _change(old: Entry, new: Entry) -> dict[str, object]:
    return {"old": entry_to_record(old), "new": entry_to_record(new)}


def register(app: typer.Typer) -> None:
    for command in (diff, rollback, merge):
        app.command()(command)
