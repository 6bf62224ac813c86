"""moetune serve."""

from typing import Annotated

import typer

from moetune.cli.options import Db, Json
from moetune.cli.output import print_json
from moetune.spec import settings


def serve(
    host: Annotated[str, typer.Option(help="Address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    log_reads: Annotated[
        bool, typer.Option("--log-reads", help="Log successful reads too, not only the rest.")
    ] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Serve lookups, tables, the miss queue and the dashboard. Writes need MOETUNE_TOKEN."""
    from moetune.api import server

    def announce(url: str) -> None:
        if as_json:
            print_json({"url": url})
        typer.echo("" if as_json else f"Serving on {url}\n", nl=False)  # echo flushes

    server.serve(db, host, port, settings.token(), log_reads, announce)


def register(app: typer.Typer) -> None:
    app.command()(serve)
