"""The options that several commands share. Defaults stand in each command's signature."""

from typing import Annotated

import typer

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH|URL",
        help="SQLite file or PostgreSQL URL. Default: MOETUNE_DB, else your data folder.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
DeviceName = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="GPU model; case, spaces and _ do not matter."),
]
Target = Annotated[
    str | None,
    typer.Option("--target", metavar="native|vllm|sglang", help="Whose kernel the config is for."),
]
Op = Annotated[
    str | None,
    typer.Option("--op", metavar="experts|grouped_mm", help="The expert layer, or the bare GEMM."),
]
Layout = Annotated[
    str | None,
    typer.Option("--layout", metavar="GNK|GKN", help="With --op grouped_mm, how B is stored."),
]
Routing = Annotated[
    str | None,
    typer.Option("--routing", metavar="PROFILE", help="The routing profile, as `list` shows it."),
]
Unordered = Annotated[
    bool,
    typer.Option("--unordered", help="The layer of callers who do not need results to repeat."),
]
