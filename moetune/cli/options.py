"""The options that several commands share. Defaults stand in each command's signature."""

from typing import Annotated

import typer

from moetune.ops import OPS
from moetune.targets import target_names

# An op's variants are layouts if they all give one result.
LAYOUT_OPS = {op.name: op.variants for op in OPS.values() if not op.variants_change_results}
_LAYOUT_CHOICES = "|".join(name.upper() for names in LAYOUT_OPS.values() for name in names)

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
    typer.Option(
        "--target",
        metavar="NAME",
        help=f"Whose kernel: {', '.join(target_names())}, or MODULE:ATTRIBUTE.",
    ),
]
Op = Annotated[
    str | None,
    typer.Option(
        "--op",
        metavar="|".join(OPS),
        help="The expert layer, the bare GEMM, or the layer's backward pass.",
    ),
]
Layout = Annotated[
    str | None,
    typer.Option(
        "--layout",
        metavar=_LAYOUT_CHOICES,
        help=f"With --op {' or '.join(LAYOUT_OPS)}, how B is stored.",
    ),
]
Routing = Annotated[
    str | None,
    typer.Option("--routing", metavar="PROFILE", help="The routing profile, as `list` shows it."),
]
Unordered = Annotated[
    bool,
    typer.Option("--unordered", help="The layer of callers who do not need results to repeat."),
]
