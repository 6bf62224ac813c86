"""`moetune list`: what is stored."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

from moetune.cli.filters import KEY_COLUMNS, Selection, TokenFilter, key_cells
from moetune.cli.options import Db, DeviceName, Json, Layout, Op, Routing, Target
from moetune.cli.output import note, print_json, print_table
from moetune.cli.shape import PartialShape, with_shape
from moetune.errors import InputError
from moetune.formats import records
from moetune.spec import Entry, Run
from moetune.table import why_stale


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
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the best configs. Each flag that names a value narrows the list."""
    from moetune.db.store import Store

    selection = Selection(shape, device, target, routing, tokens, op, layout)
    if runs and (stale or history or tokens):
        raise InputError("--runs does not go with --stale, --history or --tokens")
    with Store(db, create=False) as store:
        if not store.exists:
            note(f"there is no database at {store.name} yet")
        entries = selection.read(store)
        if runs:
            chosen = [run for run in store.runs(device=device) if selection.has(run.key(1))]
            _show_runs(chosen, as_json)
            return
        if history:
            past = store.histories(entry.key for entry in entries)
            entries = [entry for winners in past for entry in winners]
    _show_entries([e for e in entries if not stale or why_stale(e)], configs, as_json)


def _show_entries(entries: Sequence[Entry], configs: bool, as_json: bool) -> None:
    if as_json:
        listed = [records.entry_to_record(e) | {"stale": bool(why_stale(e))} for e in entries]
        print_json({"entries": listed})
        return
    columns = [*KEY_COLUMNS, "tuned us", "default us", "origin", *["config"] * configs]
    rows = []
    for entry in entries:
        origin = f"{entry.origin}, stale" if why_stale(entry) else str(entry.origin)
        times = [entry.latency_us, entry.default_us]
        rows.append([*key_cells(entry.key), *times, origin, *[entry.config] * configs])
    print_table(columns, rows)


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
