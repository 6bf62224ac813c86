"""`moetune priors`: fit the search's priors to recorded sweeps."""

from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.options import Json
from moetune.cli.output import print_json, print_table, say


def register(app: typer.Typer) -> None:
    app.command()(priors)


def priors(
    sweeps: Annotated[
        list[Path] | None,
        typer.Argument(help="More sweeps, as files or folders, beside those in the package."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where to write. Default: the package's own priors.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rebuild the priors that rank configs before any is compiled. Needs no GPU."""
    from moetune.formats.sweep import read_sweep
    from moetune.tuner.search.fit import fit_priors
    from moetune.tuner.search.priors import PRIORS_FILE, SWEEPS_DIR, sweep_files, write_priors

    files = sweep_files([SWEEPS_DIR, *(sweeps or ())])
    fitted = fit_priors([read_sweep(file) for file in files])
    write_priors(fitted, out := out or PRIORS_FILE)
    rows = [
        {"target": name, "effects": len(prior.effects), "fitted_on": list(prior.fitted_on)}
        for name, prior in fitted.items()
    ]
    if as_json:
        print_json({"out": str(out), "sweeps": list(map(str, files)), "priors": rows})
        return
    print_table(
        ("target", "effects", "fitted on"),
        ((name, len(p.effects), ", ".join(p.fitted_on)) for name, p in fitted.items()),
    )
    say(f"Wrote {out} from {len(files)} sweeps.")
