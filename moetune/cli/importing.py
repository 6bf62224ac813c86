"""`moetune import`: tables from files into the store."""

from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.options import Db, Json
from moetune.cli.output import note, print_json, say, warn
from moetune.targets.table_owners import load_table_files, table_owners


def import_tables(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folder trees.")],
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(table_owners()),
            help="Whose tables these are. Default: by their paths.",
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take every row, even where the stored one is faster.")
    ] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Read tables into the store: moetune's JSON and CSV, and the engines' own files."""
    from moetune.db.store import Store, count_outcomes
    from moetune.formats.importing import Gathered, for_every_release

    found = Gathered(None if engine is None else load_table_files(engine, "engine"))
    for path in paths:
        found.add(path)
    with Store(db) as store:
        entries = found.entries
        if replace:
            entries = [*entries, *for_every_release(entries, store.table)]
        outcomes = store.offer(entries, devices=found.devices, force=replace)[: len(found.entries)]
        kept = [row for row, end in zip(found.entries, outcomes, strict=True) if end == "kept"]
        barred = store.count_barred(kept)
    rows = count_outcomes(outcomes)
    for text in found.warnings:
        warn(text)
    if barred:
        note(f"{barred:,} rows were rolled back or withdrawn, and stay out until `moetune allow`")
    if lost := len(kept) - barred:
        note(f"{lost:,} rows did not beat the stored ones; --replace takes them anyway")
    if as_json:
        skipped = [{"file": str(file), "reason": why} for file, why in found.skipped]
        report = {"imported": found.files, "skipped": skipped}
        print_json(report | {"rows": rows, "warnings": found.warnings})
        return
    for file, why in found.skipped:
        say(f"skipped {file}: {why}")
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in rows.items())
    say(f"imported {found.files:,} file{'s' * (found.files != 1)}; rows: {counts}")


def register(app: typer.Typer) -> None:
    app.command("import")(import_tables)
