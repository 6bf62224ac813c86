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
) -> None:
    """Re-time this GPU's stale rows beside their old finalists. Shape flags narrow the rows."""
    from moetune.db.store import Store
    from moetune.tuner.revalidate import Revalidator

    selection = Selection(
        shape, target=target_name(target), tokens=tokens, op=op, layout=layout, unordered=unordered
    )
    with Store(db, create=False) as store, progress_bar() as progress:
        entries = selection.read(store)
        revalidator = Revalidator(store, everything, parse_gpus(gpus), progress)
        if replay is None:
            outcome = revalidator.on_gpu(entries)
        else:
            outcome = revalidator.from_sweep(TuneRequest(replay=replay), entries)
    for report in outcome.reports:
        print_report(report, as_json)
    document = outcome.to_dict()
    if as_json:
        print_json(document)
    else:
        say(f"Re-timed {document['revalidated']} rows; {outcome.fresh} were not stale.")
        for reason, count in Counter(reason for _, reason in outcome.skipped).items():
            say(f"Skipped {count}: {reason}")
    require_complete(outcome.reports)
