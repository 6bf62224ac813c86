"""`moetune backup` and `moetune restore`."""

from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.options import Db, Json
from moetune.cli.output import print_json, say
from moetune.errors import InputError


def backup(
    out: Annotated[Path, typer.Argument(help="The file to write. It may be an earlier backup.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Copy an SQLite database exactly, with its history and snapshots, even while it is in use."""
    from moetune.db.backup import back_up

    snapshot = back_up(db, out)
    if as_json:
        print_json({"backup": str(out), "snapshot": snapshot})
    else:
        say(f"wrote {out}, up to snapshot {snapshot}")


def restore(
    backup: Annotated[Path | None, typer.Argument(help="A file that `backup` wrote.")] = None,
    renumber: Annotated[
        bool,
        typer.Option(
            "--renumber",
            help="In place of BACKUP, after pg_restore: never reuse a lost snapshot's number.",
        ),
    ] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make the database what a backup holds. What it held before is kept beside it."""
    from moetune.db import backup as backups
    from moetune.db.store import Store

    if renumber == (backup is not None):
        raise InputError("give either a backup or --renumber")
    previous = None
    if backup is None:
        with Store(db, create=False) as store:
            store.renumber()
            snapshot = store.snapshot_number()
    else:
        _, snapshot, previous = backups.restore(backup, db)
    if as_json:
        print_json({"snapshot": snapshot, "previous": previous and str(previous)})
        return
    say(f"the database is at snapshot {snapshot}; its next one will have a much larger number")
    if previous:
        say(f"what it held before is in {previous}")
