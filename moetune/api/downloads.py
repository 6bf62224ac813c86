"""GET /v1/table. Each table is written once and kept compressed, however many ranks ask."""

import gzip
import hashlib
import io
import re
import threading
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from moetune.api.engine_zip import zip_tables
from moetune.api.live import LiveTable
from moetune.api.responses import UnknownSnapshotError
from moetune.db.store import Store
from moetune.files.text import MIB
from moetune.formats import csv_table, json_table
from moetune.spec import check_choice, check_name, device_id
from moetune.table import Table
from moetune.table.verdicts import brief_layer
from moetune.table.vocabulary import first_release_reads
from moetune.targets.row_filter import choose
from moetune.targets.table_owners import table_owners
from moetune.weights import dtype_name

_KEPT_BYTES = 32 * MIB
_KEPT_TABLES = 256
_MEDIA_TYPES = {"json": "application/json", "csv": "text/csv"}
_ROWS_HELP = "`all` from a caller that passes over the rows whose values it does not know"


class _Form(NamedTuple):
    format: str
    whole: bool  # else only the rows that the first release reads


class _Download(NamedTuple):
    etag: str
    compressed: bytes
    withheld: int


def _write(table: Table, form: _Form) -> _Download:
    rows = [row for layer in table.layers.values() for row in brief_layer(layer)]
    sent = Table(rows if form.whole else filter(first_release_reads, rows), table.devices)
    withheld = len(rows) - len(sent.entries)
    if form.format == "csv":
        lines = csv_table.to_lines(sent)
    elif withheld:
        note = f"{withheld} rows that the first release cannot read; ask with rows=all"
        lines = json_table.to_lines(sent, withheld=note)
    else:
        lines = json_table.to_lines(sent)
    return _Download(*_compress(lines), withheld)


def _compress(lines: Iterator[str]) -> tuple[str, bytes]:
    """The text's ETag, and the text as gzip."""
    digest, compressed = hashlib.sha256(), io.BytesIO()
    zipper = gzip.GzipFile(fileobj=compressed, mode="wb", compresslevel=3, mtime=0)
    with io.BufferedWriter(zipper, MIB) as file:
        for line in lines:
            digest.update(data := line.encode())
            file.write(data)
    return f'"{digest.hexdigest()[:32]}"', compressed.getvalue()


def _unzip(compressed: bytes) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
        while chunk := file.read(MIB):
            yield chunk


class _Downloads:
    def __init__(self, store: Store, live: LiveTable) -> None:
        self._store, self._live = store, live
        self._kept: dict[tuple[object, ...], _Download] = {}
        self._writing = threading.Lock()

    def get(self, device: str | None, form: _Form, pinned: int | None) -> tuple[int, _Download]:
        if pinned is not None and pinned > self._live.current.number:
            self._live.refresh()  # another replica may have handed that number out just now
        now = self._live.current
        number = now.number if pinned is None else pinned
        if number > now.number:
            raise UnknownSnapshotError(f"there is no snapshot {number}: the latest is {now.number}")
        changed = now.number
        if device is not None:
            check_name("device", device)
            now.table.check_device(device)
            changed = now.unchanged_since.get(device_id(device), 0)
        name = (now.history, device and device_id(device), form, min(number, changed))
        if found := self._kept.get(name):
            return number, found
        with self._writing:
            if (found := self._kept.get(name)) is None:
                if number < changed:
                    table = self._store.table(device, number)
                else:
                    table = now.table if device is None else now.table.for_device(device)
                found = _write(table, form)
                self._make_room(len(found.compressed))
                self._kept[name] = found
        return number, found

    def _make_room(self, size: int) -> None:
        kept = self._kept
        while kept and (
            len(kept) >= _KEPT_TABLES
            or size + sum(len(one.compressed) for one in kept.values()) > _KEPT_BYTES
        ):
            del kept[next(iter(kept))]


def _filters(
    experts: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    top_k: int | None = None,
    dtype: str = "",
    activation: str = "",
    routing: str = "",
) -> dict[str, int | str | None]:
    sizes = {"experts": experts, "hidden": hidden, "ffn": ffn, "top_k": top_k}
    words = {"dtype": dtype_name(dtype), "activation": activation, "routing": routing}
    return sizes | {name: word.lower() or None for name, word in words.items()}


def download_routes(store: Store, live: LiveTable) -> APIRouter:
    router, downloads = APIRouter(tags=["lookups"]), _Downloads(store, live)

    @router.head("/v1/table", include_in_schema=False)
    @router.get("/v1/table", responses={304: {"description": "`If-None-Match` holds the ETag."}})
    def download_table(
        request: Request,
        filters: Annotated[dict[str, int | str | None], Depends(_filters)],
        device: Annotated[str | None, Query(description="Only this GPU model's rows")] = None,
        snapshot: Annotated[int | None, Query(ge=0, description="The table as it then was")] = None,
        form: Annotated[str, Query(alias="format")] = "json",
        triton: str = "",
        rows: Annotated[Literal["all"] | None, Query(description=_ROWS_HELP)] = None,
    ) -> Response:
        """The best configs as a table file. The header `Moetune-Snapshot` gives its number.

        Without `rows=all`, JSON leaves out what the first release's clients cannot read, and
        counts that in the header `Moetune-Withheld` and in the field `withheld`.
        """
        if form not in _MEDIA_TYPES:
            check_choice("format", form, (*_MEDIA_TYPES, *table_owners()))
            table = live.current.table
            if device:
                table.check_device(device)
            chosen = choose(table.entries, device=device or None, **filters)
            packed = zip_tables(table_owners()[form], chosen, table.devices, triton or None)
            name = re.sub(r"[^A-Za-z0-9]+", "_", device or "all")
            attachment = f'attachment; filename="moetune-{form}-{name}.zip"'
            return Response(packed, 200, {"Content-Disposition": attachment}, "application/zip")
        # No client asks for CSV, and it has no place to say that rows are missing.
        whole = rows == "all" or form == "csv"
        number, (etag, compressed, withheld) = downloads.get(
            device or None, _Form(form, whole), snapshot
        )
        headers = {
            "ETag": etag,
            "Moetune-Snapshot": str(number),
            "Moetune-Withheld": str(withheld),
            "Cache-Control": "no-cache",
            "Vary": "Accept-Encoding",
        }
        held = re.findall(r'"[^"]*"|\*', request.headers.get("if-none-match", ""))
        if etag in held or "*" in held:
            return Response(status_code=304, headers=headers)
        media_type = _MEDIA_TYPES[form]
        if re.search(
            r"gzip(?!\s*;\s*q=0(?!\.\d*[1-9]))", request.headers.get("accept-encoding", "")
        ):
            return Response(compressed, 200, headers | {"Content-Encoding": "gzip"}, media_type)
        return StreamingResponse(_unzip(compressed), 200, headers, media_type)

    return router
