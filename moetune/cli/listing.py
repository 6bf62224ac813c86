"""`moetune list`: what is stored."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

from moetune.cli.filters import (
    KEY_COLUMNS,
    ROW_COLUMNS,
    Selection,
    TokenFilter,
    TritonFilter,
    key_cells,
    row_cells,
)
from moetune.cli.options import DeviceName, Json, Layout, Op, Routing, Target, Unordered
from moetune.cli.output import note, print_json, print_table
from moetune.cli.shape import PartialShape, with_shape
from moetune.cli.stores import DbOrService, open_store
from moetune.errors import InputError
from moetune.formats import records
from moetune.spec import Entry, Run
from moetune.table import why_stale
from moetune.table.history import FormerWinner

_Row = tuple[Entry, FormerWinner | None]  # with its place in the history, unless it is best


@with_shape
def list_stored(
    shape: PartialShape,
    tokens: TokenFilter = None,
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    stale: Annotated[bool, typer.Option("--stale", help="Only rows that are stale here.")] = False,
    history: Annotated[bool, typer.Option("--history", help="Former winners instead.")] = False,
    runs: Annotated[bool, typer.Option("--runs", help="Tuning runs instead.")] = False,
    configs: Annotated[bool, typer.Option("--configs", help="Show each row's config.")] = False,
    db: DbOrService = None,
    as_json: Json = False,
    unordered: Unordered = False,
    triton: TritonFilter = None,
) -> None:
    """List the best configs. Each flag that names a value narrows the list."""
    selection = Selection(shape, device, target, routing, tokens, op, layout, unordered, triton)
    if runs and (stale or history or tokens or triton):
        raise InputError("--runs does not go with --stale, --history, --tokens or --triton")
    with open_store(db) as store:
        if not store.exists:
            note(f"there is no database at {store.name} yet")
        if runs:
            if device is not None:
                store.check_device(device)
            chosen = [run for run in store.runs(device=device) if selection.has(run.key(1))]
            _show_runs(chosen, as_json)
            return
        rows: list[_Row]
        if history:
            rows = [(past.entry, past) for past in selection.read_history(store)]
        else:
            rows = [(entry, None) for entry in selection.read(store)]
    rows = [row for row in rows if not stale or why_stale(row[0])]
    if as_json:
        print_json({"entries": [_record(*row) for row in rows]})
        return
    columns = [*ROW_COLUMNS, "tuned us", "default us", "origin", *["fate"] * history]
    lines = [[*_cells(entry, past), *[entry.config] * configs] for entry, past in rows]
    print_table([*columns, *["config"] * configs], lines)


def _record(entry: Entry, past: FormerWinner | None) -> dict[str, object]:
    fate = {"fate": past.fate, "barred": past.barred} if past else {}
    return records.entry_to_record(entry) | {"stale": bool(why_stale(entry))} | fate


def _cells(entry: Entry, past: FormerWinner | None) -> list[object]:
    origin = f"{entry.origin}, stale" if why_stale(entry) else str(entry.origin)
    fate = [f"{past.fate}, barred" if past.barred else str(past.fate)] if past else []
    return [*row_cells(entry), entry.latency_us, entry.default_us, origin, *fate]


def _show_runs(runs: Sequence[Run], as_json: bool) -> None:
    if as_json:
        print_json({"runs": [records.run_to_record(run) for run in runs]})
        return
    rows = []
    for run in runs:
        started = datetime.fromtimestamp(run.started_at, UTC).strftime("%Y-%m-%d %H:%M")
        seconds = "unfinished" if run.finished_at is None else run.finished_at - run.started_at
        cells = key_cells(run.key(1))
        rows.append([run.id, started, seconds, *cells[:2], *cells[3:], str(run.origin)])
    layer = [column for column in KEY_COLUMNS if column != "T"]
    print_table(["run", "started (UTC)", "seconds", *layer, "origin"], rows)


def register(app: typer.Typer) -> None:
    app.command("list")(list_stored)
