"""GET /v1/table: a table for a person, a script, an engine or a runtime."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from moetune.api import gzip_parts
from moetune.api.engine_zip import zip_tables
from moetune.api.live import LiveTable
from moetune.api.served_tables import Form, Question, Served, ServedTables
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats import runtime_rows
from moetune.spec import check_choice, check_name
from moetune.spec.versions import installed_triton
from moetune.table import Table
from moetune.table.toolchains import rows_for
from moetune.targets.row_filter import choose
from moetune.targets.table_owners import table_owners
from moetune.weights import dtype_name

_MEDIA_TYPES = {"json": "application/json", "csv": "text/csv"}
_FORMAT_HELP = "json, csv, or an engine such as vllm or sglang for a zip of its files"
_ROWS_HELP = "`all` for every row of every Triton release; `runtime` is for moetune's client"
_TRITON_HELP = "For an engine's files: the server's Triton version"
_RUNTIME_ETAG = re.compile(r'"([^":]*):([0-9]{1,18})"')  # a database's identity and a snapshot
_ACCEPTS_GZIP = re.compile(r"gzip(?!\s*;\s*q=0(?!\.\d*[1-9]))")


async def _question(
    device: Annotated[str, Query(description="Only this GPU model's rows")] = "",
    snapshot: Annotated[int | None, Query(ge=0, description="The table as it then was")] = None,
    experts: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    top_k: int | None = None,
    dtype: str = "",
    activation: str = "",
    target: str = "",
    op: str = "",
    routing: str = "",
) -> Question:
    sizes = {"experts": experts, "hidden": hidden, "ffn": ffn, "top_k": top_k}
    words = {"dtype": dtype_name(dtype), "activation": activation, "target": target}
    words |= {"op": op, "routing": routing}
    for name, word in (words | {"device": device}).items():
        check_name(name, word)
    filters: dict[str, int | str] = {name: word.lower() for name, word in words.items() if word}
    filters |= {name: size for name, size in sizes.items() if size is not None}
    return Question(device or None, tuple(filters.items()), snapshot)


def download_routes(store: Store, live: LiveTable) -> APIRouter:
    router, tables = APIRouter(tags=["lookups"]), ServedTables(store, live)

    @router.head("/v1/table", include_in_schema=False)
    @router.get("/v1/table", responses={304: {"description": "`If-None-Match` holds the ETag."}})
    async def download_table(
        request: Request,
        question: Annotated[Question, Depends(_question)],
        format: Annotated[str, Query(description=_FORMAT_HELP)] = "json",
        rows: Annotated[Literal["all", "runtime"] | None, Query(description=_ROWS_HELP)] = None,
        triton: Annotated[str, Query(description=_TRITON_HELP, pattern=r"^[\w.+]{0,64}$")] = "",
    ) -> Response:
        """The best configs as a table file. The header `Moetune-Snapshot` gives its number.

        Without `rows=all`, JSON leaves out what the first release's clients cannot use, and
        counts that in the header `Moetune-Withheld` and in the field `withheld`.
        """
        if rows == "runtime":
            return await _for_runtime(tables, request, question)
        if format not in _MEDIA_TYPES:
            check_choice("format", format, (*_MEDIA_TYPES, *table_owners()))
            return await tables.use_rows(
                question, lambda table: _for_engine(table, question, format, triton or None)
            )
        # No client asks for CSV, and it has no place to say that rows are missing.
        form: Form = "csv" if format == "csv" else "whole" if rows else "first_release"
        served = await tables.table(question, form)
        assert served.body is not None
        headers = {"Moetune-Withheld": str(served.body.withheld), "Cache-Control": "no-cache"}
        return _respond(request, served, served.body.etag, _MEDIA_TYPES[format], headers)

    return router


async def _for_runtime(tables: ServedTables, request: Request, question: Question) -> Response:
    """The device's table; or, to a caller that sends the ETag of one, the changes since."""
    if question.device is None or question.filters:
        raise InputError("rows=runtime needs a device, and takes no other filter")
    served, held = None, _RUNTIME_ETAG.search(request.headers.get("if-none-match", ""))
    if held and question.pinned is None:
        served = await tables.changes(question.device, held[1], int(held[2]))
    served = served or await tables.table(question, "runtime")
    # No cache may give one caller's changes to another.
    headers = {"Moetune-Database": served.database, "Cache-Control": "no-store"}
    etag = f'"{served.database}:{served.snapshot}"'
    return _respond(request, served, etag, runtime_rows.MEDIA_TYPE, headers)


def _for_engine(table: Table, question: Question, engine: str, triton: str | None) -> Response:
    if question.device is not None:
        table.check_device(question.device)
    chosen = choose(table.entries, device=question.device, **dict(question.filters))
    rows = rows_for(chosen, triton or installed_triton())
    packed = zip_tables(table_owners()[engine], rows, table.devices, triton)
    device = re.sub(r"[^A-Za-z0-9]+", "_", question.device or "all")
    attachment = f'attachment; filename="moetune-{engine}-{device}.zip"'
    return Response(packed, 200, {"Content-Disposition": attachment}, "application/zip")


def _respond(
    request: Request, served: Served, etag: str, media_type: str, headers: dict[str, str]
) -> Response:
    headers |= {"ETag": etag, "Moetune-Snapshot": str(served.snapshot), "Vary": "Accept-Encoding"}
    held = re.findall(r'"[^"]*"|\*', request.headers.get("if-none-match", ""))
    if served.body is None or etag in held or "*" in held:
        return Response(status_code=304, headers=headers)
    compressed = served.body.compressed
    if _ACCEPTS_GZIP.search(request.headers.get("accept-encoding", "")):
        return Response(compressed, 200, headers | {"Content-Encoding": "gzip"}, media_type)
    return StreamingResponse(gzip_parts.decompress(compressed), 200, headers, media_type)
