"""`moetune revalidate`: re-time stale rows after a Triton, driver or kernel change."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.filters import Selection, TokenFilter
from moetune.cli.options import Db, Json, Layout, Op, Unordered
from moetune.cli.output import print_json, say
from moetune.cli.shape import PartialShape, with_shape
from moetune.cli.tuning import (
    Gpus,
    TargetOrPlace,
    parse_gpus,
    print_report,
    progress_bar,
    require_complete,
    target_name,
)
from moetune.formats.sweep import read_sweep
from moetune.spec import settings
from moetune.spec.versions import installed_triton
from moetune.table.toolchains import rows_for
from moetune.tuner.request import TuneRequest


def register(app: typer.Typer) -> None:
    app.command()(revalidate)


@with_shape
def revalidate(
    shape: PartialShape,
    tokens: TokenFilter = None,
    target: TargetOrPlace = None,
    op: Op = None,
    layout: Layout = None,
    unordered: Unordered = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also re-time the rows that are not stale.")
    ] = False,
    gpus: Gpus = "0",
    replay: Annotated[
        Path | None, typer.Option(metavar="SWEEP", help="Re-time replayed rows from this sweep.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
    push: Annotated[
        str | None, typer.Option(metavar="URL", help="Upload the results; needs MOETUNE_TOKEN.")
    ] = None,
) -> None:
    """Re-time this GPU's stale rows beside their old finalists. Shape flags narrow the rows."""
    from moetune.db.store import Store
    from moetune.fleet.push import check_push, push_run
    from moetune.tuner.revalidate import Revalidator

    selection = Selection(
        shape, target=target_name(target), tokens=tokens, op=op, layout=layout, unordered=unordered
    )
    if push is not None:
        check_push(push, settings.token())
    triton = installed_triton() if replay is None else read_sweep(replay).triton
    pushed = []
    with Store(db, create=False) as store:
        # Once a key has a row for this Triton, its rows for others need nothing.
        entries = rows_for(selection.read(store), triton)
        with progress_bar() as progress:
            revalidator = Revalidator(store, everything, parse_gpus(gpus), progress)
            if replay is None:
                outcome = revalidator.on_gpu(entries)
            else:
                outcome = revalidator.from_sweep(TuneRequest(replay=replay), entries)
        for report in outcome.reports:
            print_report(report, as_json)
            if push is not None:
                pushed.append(push_run(push, settings.token(), store, report.run.id))
    document = outcome.to_dict() | ({"pushed": pushed} if push else {})
    if as_json:
        print_json(document)
    else:
        say(f"Re-timed {document['revalidated']} rows; {outcome.fresh} were not stale.")
        for reason, count in Counter(reason for _, reason in outcome.skipped).items():
            say(f"Skipped {count}: {reason}")
        for counts in pushed:
            say("Pushed: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    require_complete(outcome.reports)
