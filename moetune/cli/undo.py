"""`moetune rollback`, `withdraw` and `allow`: taking configs back, and letting them return."""

from collections.abc import Sequence
from typing import Annotated

import typer

from moetune.cli.filters import (
    ROW_COLUMNS,
    Selection,
    TokenFilter,
    TritonFilter,
    change_record,
    print_changes,
    row_cells,
)
from moetune.cli.options import DeviceName, Json, Layout, Op, Routing, Target, Unordered
from moetune.cli.output import note, print_json, print_table, say
from moetune.cli.shape import PartialShape, with_shape
from moetune.cli.stores import DbOrService, existing_store, open_store
from moetune.errors import InputError
from moetune.formats.records import entry_to_record
from moetune.spec import Entry, device_id
from moetune.table.shipped import shipped_rows

RunFilter = Annotated[
    str | None, typer.Option("--run", metavar="ID", help="Only this run's winners.")
]
Everything = Annotated[bool, typer.Option("--all", help="Every row.")]


def _check_chosen(selection: Selection, everything: bool, verb: str) -> None:
    if not (selection.narrows or everything):
        raise InputError(f"say what to {verb}: a shape, --tokens, --device, --run ID, or --all")


@with_shape
def rollback(
    shape: PartialShape,
    tokens: TokenFilter = None,
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    run: RunFilter = None,
    everything: Everything = False,
    db: DbOrService = None,
    as_json: Json = False,
    unordered: Unordered = False,
    triton: TritonFilter = None,
) -> None:
    """Undo the chosen keys' latest change of config. The undone one is barred until `allow`."""
    selection = Selection(
        shape, device, target, routing, tokens, op, layout, unordered, triton, run
    )
    _check_chosen(selection, everything, "roll back")
    with existing_store(db) as store:
        chosen = selection.read(store)
        if not chosen:
            raise InputError("nothing to roll back: no best config has the values given")
        done = store.rollback(chosen if run or triton else [entry.key for entry in chosen])
    if not done:
        raise InputError(
            "nothing to roll back: the chosen rows have no earlier config to return to"
        )
    keys = {entry.key.identity for entry in chosen}
    if left := len(keys - {undone.key.identity for undone, _ in done}):
        note(f"{left:,} rows have no earlier config, and stay as they are; `withdraw` removes them")
    if as_json:
        print_json({"rolled_back": [change_record(*pair) for pair in done], "unchanged": left})
    else:
        print_changes(done)


@with_shape
def withdraw(
    shape: PartialShape,
    tokens: TokenFilter = None,
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    unordered: Unordered = False,
    triton: TritonFilter = None,
    run: RunFilter = None,
    everything: Everything = False,
    shipped: Annotated[
        bool, typer.Option("--shipped", help="The rows that ship with moetune instead.")
    ] = False,
    db: DbOrService = None,
    as_json: Json = False,
) -> None:
    """Stop serving the chosen configs. Nothing promotes them again until `allow`."""
    selection = Selection(
        shape, device, target, routing, tokens, op, layout, unordered, triton, run
    )
    _check_chosen(selection, everything, "withdraw")
    if shipped and not _shipped(selection):
        raise InputError("nothing to withdraw: no shipped row has the values given")
    with open_store(db, create=shipped) as store:
        chosen = _shipped(selection) if shipped else selection.read(store)
        if not chosen:
            why = "no best config has the values given"
            why = why if store.exists else f"there is no database at {store.name}"
            hint = "; --shipped withdraws the shipped rows" if _shipped(selection) else ""
            raise InputError(f"nothing to withdraw: {why}{hint}")
        done = store.withdraw(chosen)
    if as_json:
        print_json({"withdrawn": [entry_to_record(entry) for entry in done]})
        return
    _show(done)
    say(f"withdrew {len(done):,} rows; `moetune allow` with the same filters lets them return")


def _shipped(selection: Selection) -> list[Entry]:
    device = selection.device and device_id(selection.device)
    rows = filter(selection.has_row, shipped_rows())
    return [row for row in rows if device in (None, device_id(row.key.device))]


@with_shape
def allow(
    shape: PartialShape,
    tokens: TokenFilter = None,
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    unordered: Unordered = False,
    triton: TritonFilter = None,
    run: RunFilter = None,
    everything: Everything = False,
    db: DbOrService = None,
    as_json: Json = False,
) -> None:
    """Let configs that were rolled back or withdrawn compete again, under the promotion rule."""
    selection = Selection(
        shape, device, target, routing, tokens, op, layout, unordered, triton, run
    )
    _check_chosen(selection, everything, "allow")
    with existing_store(db) as store:
        chosen = [past.entry for past in selection.read_history(store) if past.barred]
        if not chosen:
            raise InputError("nothing to allow: no barred config has the values given")
        promoted = sum(outcome in ("added", "promoted") for outcome in store.allow(chosen))
    if as_json:
        print_json({"allowed": [entry_to_record(entry) for entry in chosen], "promoted": promoted})
        return
    _show(chosen)
    say(f"allowed {len(chosen):,} rows, of which {promoted:,} are best configs again")


def _show(entries: Sequence[Entry]) -> None:
    rows = [[*row_cells(entry), entry.latency_us, entry.config] for entry in entries]
    print_table([*ROW_COLUMNS, "tuned us", "config"], rows)
