"""Tables as compressed bodies. Each layer is written once, so a change costs only its layer."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from moetune.api import gzip_parts
from moetune.api.gzip_parts import Part, compress
from moetune.db.results import batches
from moetune.files.text import MIB
from moetune.formats import csv_table, json_table, runtime_rows
from moetune.formats.records import entry_to_record
from moetune.spec import Device, Entry, Key
from moetune.table import Table
from moetune.table.toolchains import rows_for
from moetune.table.verdicts import brief_layer
from moetune.table.vocabulary import first_release_reads

# The first release's clients hold one row of a key and do not name their Triton. They get the rows
# for the Triton that it was released with, so that a canary changes nothing for them.
_FIRST_RELEASE_TRITON = "3.6"
FIRST_RELEASE_MAX_BYTES = 128 * MIB  # its clients drop a larger answer


class Selection(NamedTuple):
    """The part of a table that was asked for."""

    layers: Mapping[Key, Sequence[Entry]]
    devices: Sequence[Device]
    withdrawn: Sequence[Entry]
    is_one_device: bool


class Body(NamedTuple):
    etag: str
    compressed: bytes
    withheld: int = 0


def body_of(parts: Sequence[Part], withheld: int = 0) -> Body:
    digest = hashlib.sha256(b"".join(part.digest for part in parts)).hexdigest()
    return Body(f'"{digest[:32]}"', gzip_parts.join(parts), withheld)


class _Written(NamedTuple):
    rows: Sequence[Entry]
    part: Part
    sent: int  # how many of the rows


class _LayerParts:
    """Keeps each layer's text, compressed, until its rows change."""

    def __init__(self, write: Callable[[Sequence[Entry]], tuple[str, int]]) -> None:
        self.write = write
        self._kept: dict[Key, _Written] = {}

    def of(self, layers: Mapping[Key, Sequence[Entry]]) -> list[_Written]:
        for layer, rows in layers.items():
            # Tables share the rows that have not changed, and those compare at once.
            if layer not in self._kept or self._kept[layer].rows != rows:
                text, sent = self.write(rows)
                self._kept[layer] = _Written(rows, compress(text), sent)
        return [self._kept[layer] for layer in layers]


class BodyWriter:
    """Each method writes one form. A method must not run in two threads at once."""

    def __init__(self) -> None:
        self._runtime = _LayerParts(_runtime_text)
        self._whole = _LayerParts(_json_text)
        self._first = _LayerParts(lambda rows: _json_text(_for_first_release(rows)))
        self._abridged = _LayerParts(lambda rows: _json_text(_abridge(_for_first_release(rows))))
        self._withdrawn = _LayerParts(lambda rows: _runtime_text(rows, "withdrawn"))

    def runtime(self, chosen: Selection) -> Body:
        withdrawn = defaultdict[Key, list[Entry]](list)
        for row in chosen.withdrawn:
            withdrawn[row.key.layer].append(row)
        layers = [*self._runtime.of(chosen.layers), *self._withdrawn.of(withdrawn)]
        head = compress(runtime_rows.head_line(None, lists_withdrawn=True))
        return body_of([head, *(layer.part for layer in layers), compress(runtime_rows.END)])

    def whole(self, chosen: Selection) -> Body:
        return body_of(*_json_parts(self._whole, chosen))

    def first_release(self, chosen: Selection) -> Body:
        parts, withheld = _json_parts(self._first, chosen)
        if chosen.is_one_device and sum(part.size for part in parts) > FIRST_RELEASE_MAX_BYTES:
            note = "too large with incumbents and withdrawn rows; ask with rows=all"
            parts, _ = _json_parts(self._abridged, chosen._replace(withdrawn=()), abridged=note)
        return body_of(parts, withheld)

    def csv(self, chosen: Selection) -> Body:
        """No client polls for it, so nothing of it is kept."""
        rows = [row for layer in chosen.layers.values() for row in brief_layer(layer)]
        lines = csv_table.to_lines(Table(rows, chosen.devices, chosen.withdrawn))
        return body_of([compress("".join(batch)) for batch in batches(lines)])


def _runtime_text(rows: Sequence[Entry], role: runtime_rows.Role = "best") -> tuple[str, int]:
    return runtime_rows.layer_line(rows, role), len(rows)


def _json_text(rows: Sequence[Entry]) -> tuple[str, int]:
    """As `json_table.to_lines` writes rows that follow others."""
    brief = brief_layer(rows) if rows else ()
    return "".join(",\n" + json.dumps(entry_to_record(row)) for row in brief), len(rows)


def _for_first_release(rows: Sequence[Entry]) -> list[Entry]:
    return rows_for(filter(first_release_reads, rows), _FIRST_RELEASE_TRITON)


def _abridge(rows: Sequence[Entry]) -> list[Entry]:
    return [replace(row, incumbent=None) for row in rows]


def _json_parts(kept: _LayerParts, chosen: Selection, **notes: str) -> tuple[list[Part], int]:
    """The document's parts, and the number of rows that it leaves out."""
    layers = kept.of(chosen.layers)
    if withheld := sum(len(layer.rows) - layer.sent for layer in layers):
        notes["withheld"] = f"{withheld} rows that the first release cannot use; ask with rows=all"
    *head, end = json_table.to_lines(Table((), chosen.devices, chosen.withdrawn), **notes)
    layers = [layer for layer in layers if layer.sent]
    if layers:
        head.append(kept.write(layers[0].rows)[0].removeprefix(","))
    parts = [compress("".join(head)), *(layer.part for layer in layers[1:]), compress(end)]
    return parts, withheld
