"""`moetune doctor`: the device, versions and config source, and what needs fixing."""

import typer

from moetune.cli.options import Db, DeviceName, Json
from moetune.cli.output import print_json, print_table, say
from moetune.cli.shape import with_shape
from moetune.spec import Shape


def register(app: typer.Typer) -> None:
    app.command()(doctor)


@with_shape
def doctor(
    shape: Shape | None, device: DeviceName = None, db: Db = None, as_json: Json = False
) -> None:
    """Show what the ops would use here, what is stale or missing, and the command that fixes it."""
    from moetune.runtime.doctor import examine

    found = examine(db, device, shape)
    if as_json:
        print_json(found.to_dict())
        return
    gpu = found.device
    say(f"Device:   {gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)" if gpu else "Device:   none")
    versions = (f"{name} {version or 'not installed'}" for name, version in found.versions.items())
    say(f"Versions: {', '.join(versions)}")
    say(f"Source:   {found.source}")
    if gpu:
        say(f"Shipped:  {found.shipped_rows} rows for this device")
    for rows in (found.layers, found.gemms, found.lookups):
        if rows:
            say()
            columns = list(dict.fromkeys(name for row in rows for name in row))
            print_table(columns, [list(map(row.get, columns)) for row in rows])
    say()
    for problem in found.problems:
        say(f"Problem: {problem.what}\n    Fix: {problem.fix}")
    if not found.problems:
        say("No problems found.")
