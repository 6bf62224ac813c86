"""moetune's own table as JSON: what `export` writes and `GET /v1/table` serves."""

import json
from collections.abc import Iterator
from typing import Any

from moetune.errors import InputError
from moetune.formats import records
from moetune.spec.bulk import collector_paused
from moetune.table import Table

FORMAT = "moetune-table"
FORMAT_VERSION = 1


def to_document(table: Table) -> dict[str, Any]:
    return _head(table) | {"entries": [records.entry_to_record(e) for e in table.entries]}


def to_lines(table: Table, **notes: object) -> Iterator[str]:
    """The document's text, one entry a line, without holding all of it in memory.

    `notes` are further fields, which readers of the table ignore.
    """
    head = (_head(table) | notes).items()
    yield "{" + "".join(f"{json.dumps(name)}: {json.dumps(value)}, " for name, value in head)
    yield '"entries": ['
    for index, entry in enumerate(table.entries):
        yield (",\n" if index else "\n") + json.dumps(records.entry_to_record(entry))
    yield "\n]}\n"


@collector_paused()
def from_document(document: object) -> Table:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(
            f'not a moetune table (it lacks "format": "{FORMAT}"); an engine\'s table is known '
            "by its file name, E=...,N=...,device_name=..."
        )
    check_version(document.get("format_version"))
    return Table(
        records.read_all(document.get("entries"), "entries", records.entry_from_record),
        records.read_all(document.get("devices", []), "devices", records.device_from_record),
        records.read_all(document.get("withdrawn", []), "withdrawn", records.entry_from_record),
    )


def check_version(version: object) -> None:
    """Refuse a table that this release cannot read."""
    if type(version) is not int or version < 1:
        raise InputError(f"format_version must be a whole number from 1, not {version!r:.80}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"format version {version} is newer than this moetune reads ({FORMAT_VERSION}): "
            "upgrade moetune"
        )


def _head(table: Table) -> dict[str, Any]:
    devices = [records.device_to_record(device) for device in table.devices]
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "devices": devices}
    if table.withdrawn:
        head["withdrawn"] = [records.entry_to_record(entry) for entry in table.withdrawn]
    return head
