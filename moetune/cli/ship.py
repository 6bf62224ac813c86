"""`moetune ship-tables`: rebuild the tables that ship in the package."""

from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.options import Db, Json
from moetune.cli.output import note, print_json, say
from moetune.cli.tuning import (
    EarlyStop,
    Gpus,
    parse_gpus,
    print_report,
    progress_bar,
    require_complete,
)
from moetune.errors import InputError
from moetune.spec import check_choice
from moetune.tuner.request import TuneRequest, parse_duration_s


def register(app: typer.Typer) -> None:
    app.command("ship-tables")(ship_tables)


def ship_tables(
    layers: Annotated[
        list[str] | None, typer.Argument(help="Such as qwen3-30b-tp1. Default: all of them.")
    ] = None,
    tune: Annotated[
        bool, typer.Option(help="With --no-tune, only write what the database holds; needs no GPU.")
    ] = True,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Time limit for each layer. Default: 55s.")
    ] = None,
    early_stop: EarlyStop = None,
    gpus: Gpus = "0",
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Default: the package's own folder.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Tune the usual layers on this GPU, and write them into the package's table for it."""
    from moetune.db.store import Store
    from moetune.runtime import shipped
    from moetune.spec.devices import local_device
    from moetune.tuner.tune import tune as tune_layer

    for name in layers or ():
        check_choice("a layer", name, tuple(shipped.LAYERS))
    budget_s = None if budget is None else parse_duration_s(budget)
    requests = {
        name: TuneRequest(
            shipped.LAYERS[name],
            tokens=shipped.TOKENS.get(name),
            budget_s=budget_s,
            gpus=parse_gpus(gpus),
            early_stop=early_stop,
        )
        for name in (layers or shipped.LAYERS if tune else ())
    }
    if tune:
        local_device()  # without a GPU, not even an empty database is left behind
    reports = []
    with Store(db, create=tune) as store:
        for name, request in requests.items():
            note(f"Tuning {name}")
            with progress_bar() as progress:
                reports.append(tune_layer(request, store, progress))
            print_report(reports[-1], as_json)
        written = dict(shipped.write_shipped(store.table(), out or shipped.FOLDER))
    rows = {str(path): len(table.entries) for path, table in written.items()}
    if not rows and not tune:
        raise InputError(f"{store.name} holds no measured native rows of the shipped layers")
    if as_json:
        print_json({"tables": rows})
    for path, count in () if as_json else rows.items():
        say(f"Wrote {count} rows to {path}")
    require_complete(reports)
