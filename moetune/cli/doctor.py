"""`moetune doctor`: the device, versions and config source, and what needs fixing."""

from typing import TYPE_CHECKING, Annotated

import typer

from moetune.cli.options import Db, DeviceName, Json
from moetune.cli.output import print_json, print_table, say, say_wrapped
from moetune.cli.shape import with_shape
from moetune.errors import MoetuneError
from moetune.spec import Shape

if TYPE_CHECKING:
    from moetune.runtime.doctor import Findings


def register(app: typer.Typer) -> None:
    app.command()(doctor)


@with_shape
def doctor(
    shape: Shape | None,
    device: DeviceName = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if there is a problem.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show what the ops would use here, what is stale or missing, and the command that fixes it."""
    from moetune.runtime.doctor import examine

    found = examine(db, device, shape)
    if as_json:
        print_json(found.to_dict())
    else:
        _show(found)
    if strict and (count := len(found.problems)):
        raise MoetuneError(f"found {count} problem{'s' * (count > 1)}")


def _show(found: "Findings") -> None:
    gpu = found.device
    say(f"Device:   {gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)" if gpu else "Device:   none")
    versions = (f"{name} {version or 'not installed'}" for name, version in found.versions.items())
    say_wrapped(f"Versions: {', '.join(versions)}")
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
        say_wrapped(f"Problem: {problem.what}")
        say(f"    Fix: {problem.fix}")
    if not found.problems:
        say("No problems found.")
