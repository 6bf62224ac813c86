"""`moetune sweep`: write a run's trials as a sweep, to replay it or to fit priors on it."""

from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.options import Db, Json
from moetune.cli.output import print_json, say
from moetune.errors import InputError


def register(app: typer.Typer) -> None:
    app.command()(sweep)


def sweep(
    out: Annotated[Path, typer.Option(metavar="PATH", help="The .csv or .csv.gz file to write.")],
    run_id: Annotated[
        str | None, typer.Option("--run", metavar="ID", help="Default: the latest measured run.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write a tuning run's trials in the sweep format."""
    from moetune.db.store import Store
    from moetune.formats.sweep import write_sweep
    from moetune.tuner.recorded_sweep import as_sweep, latest_search

    with Store(db, create=False) as store:
        run = latest_search(store) if run_id is None else store.run(run_id)
        if run is None:
            raise InputError(
                f"{store.name} holds no {f'run {run_id}' if run_id else 'measured run'}"
            )
        recorded = as_sweep(store, run)
    write_sweep(recorded, out)
    rows = sum(map(len, recorded.measurements.values()))
    if as_json:
        print_json({"run_id": run.id, "file": str(out), "rows": rows})
    else:
        say(f"Wrote {rows:,} trials of run {run.id} to {out}")
