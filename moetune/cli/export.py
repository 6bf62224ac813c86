"""`moetune export`: the best configs as files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.filters import Selection, check_triton
from moetune.cli.options import DeviceName, Json, Layout, Op, Routing, Target
from moetune.cli.output import print_json, say, warn
from moetune.cli.shape import PartialShape, with_shape
from moetune.cli.stores import DbOrService, open_store
from moetune.errors import InputError
from moetune.formats.tables import WRITERS, is_database, write_table
from moetune.spec import EXPERTS, check_choice, device_id
from moetune.table import Table
from moetune.targets import get_target, load_target
from moetune.targets.row_filter import choose
from moetune.targets.table_owners import load_table_files, table_owners

_NO_MATCH = "nothing to export: no stored row has the values given"


def _formats() -> tuple[str, ...]:
    return (*WRITERS, *table_owners())


@with_shape
def export(
    shape: PartialShape,
    destination: Annotated[
        str,
        typer.Option(
            "--out", "-o", metavar="PATH", help="A file, or - for stdout; for an engine, a folder."
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option(metavar="|".join(_formats()), help="Default: csv for a .csv file, else json."),
    ] = None,
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    triton: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION",
            help="Only the rows that this Triton gets. For an engine, default: the installed one.",
        ),
    ] = None,
    db: DbOrService = None,
    as_json: Json = False,
) -> None:
    """Write the best configs as a table: moetune's own, or the files that an engine reads."""
    out = Path(destination)
    format = format or ("csv" if out.name.lower().endswith((".csv", ".csv.gz")) else "json")
    format = load_target(format).name if ":" in format else format.lower()
    check_choice("format", format, _formats())
    if not destination or (format in WRITERS and destination.endswith("/")):
        kind = "file" if format in WRITERS else "folder"
        raise InputError(f"--out must name a {kind} for --format {format}, not {destination!r}")
    selection = Selection(shape, device, target, routing, op=op, layout=layout)
    check_triton(triton)
    with open_store(db) as store:
        if not store.exists and (out.is_file() or format not in WRITERS):
            raise InputError(f"nothing to export: there is no database at {store.name}")
        if device is not None:
            store.check_device(device)
        # An engine's file may spell the device in a way that only its owner can match.
        of_device = device if format in WRITERS else None
        table = store.table(of_device, experts=shape.experts, ffn=selection.stored_ffn)
    if format not in WRITERS:
        _target_tables(table.for_triton(triton), selection, format, out, triton, as_json)
        return
    table = _selected(table if triton is None else table.for_triton(triton), selection)
    if not table.entries and selection.narrows:
        raise InputError(_NO_MATCH)
    _own_table(table, format, out, as_json)


def _selected(table: Table, selection: Selection) -> Table:
    entries = [entry for entry in table.entries if selection.has_row(entry)]
    names = {device_id(entry.key.device) for entry in entries}
    devices = [device for device in table.devices if device_id(device.name) in names]
    return Table(entries, devices, filter(selection.has_row, table.withdrawn))


def _own_table(table: Table, format: str, out: Path, as_json: bool) -> None:
    if not table.entries:
        warn("the database has no configs, so the table is empty")
    if str(out) == "-":
        if as_json and format != "json":
            raise InputError("--json and a CSV table cannot both go to stdout")
        sys.stdout.buffer.writelines(line.encode() for line in WRITERS[format](table))
        return
    if is_database(out):
        raise InputError(f"{out} is a database, and export will not overwrite it")
    write_table(table, out, format)
    if as_json:
        print_json({"format": format, "files": [str(out)], "rows": len(table.entries)})
    else:
        say(f"wrote {len(table.entries):,} rows to {out}")


def _target_tables(
    table: Table, selection: Selection, name: str, out: Path, triton: str | None, as_json: bool
) -> None:
    if selection.target not in (None, name):
        raise InputError(f"a {selection.target} config is not valid for {name}'s kernel")
    get_target(name).check_op(selection.op or EXPERTS)
    if str(out) == "-":
        raise InputError(f"{name}'s tables go into a folder, not to stdout")
    entries = choose(table.entries, device=selection.device, **selection.fields)
    if selection.narrows and not entries:
        raise InputError(_NO_MATCH)
    done = load_table_files(name).export(entries, out, devices=table.devices, triton=triton)
    if as_json:
        print_json(done.to_dict())
    else:
        say("\n".join(done.lines()))


def register(app: typer.Typer) -> None:
    app.command()(export)
