"""moetune's own table as CSV: one row per entry, safe in a spreadsheet, read back exactly."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from moetune.errors import InputError
from moetune.files.csv_rows import decimal, guard, parse_csv, unguard, whole_number
from moetune.files.text import parse_json
from moetune.formats import records
from moetune.formats.json_table import FORMAT_VERSION, check_version
from moetune.spec import Device, Entry, Key, device_id
from moetune.spec.bulk import once_per_config
from moetune.table import Table
from moetune.targets import NATIVE
from moetune.targets.engine.launch import SPELLINGS

COLUMNS = (
    "format_version", *Key._fields, "config", "origin", *records.TIME_FIELDS, "incumbent",
    *records.TOOLCHAIN_FIELDS, "created_at", "run_id", "source", "device_limits",
)  # fmt: skip
_REQUIRED = ("format_version", "device", "experts", "tokens", "ffn", "target", "config", "origin")
_WHOLE = {"format_version", "experts", "tokens", "hidden", "ffn", "top_k"}
_DECIMAL = {*records.TIME_FIELDS, "created_at"}
_PAIRS = {"config", "incumbent", "device_limits"}


def to_lines(table: Table) -> Iterator[str]:
    limits = {}
    for device in table.devices:
        record = records.device_to_record(device)
        del record["name"]
        limits[device_id(device.name)] = _write_pairs(record)
    write_config = once_per_config(_write_pairs)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    yield ",".join(COLUMNS) + "\n"
    for entry in table.entries:
        record = records.entry_to_record(entry)
        record |= record["toolchain"] | {
            "format_version": FORMAT_VERSION,
            "config": write_config(entry.config),
            "incumbent": entry.incumbent and write_config(entry.incumbent),
            "source": None if entry.source is None else json.dumps(record["source"]),
            "device_limits": limits.get(device_id(entry.key.device)),
        }
        cells = [record[column] for column in COLUMNS]
        writer.writerow([guard(cell) if isinstance(cell, str) else cell for cell in cells])
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()


def from_text(text: str, name: str) -> Table:
    file = parse_csv(text, name, _REQUIRED)
    entries: list[Entry] = []
    devices: dict[str, Device] = {}
    for line, cells in file.rows:
        try:
            check_version(whole_number(cells["format_version"], "format_version"))
            # moetune's own kernels have only lower-case fields, however the file spells them.
            is_native = cells["target"].lower() in ("", NATIVE)
            record = {
                column: _read_cell(column, cell, file.delimiter, is_native)
                for column, cell in cells.items()
                if cell
            }
            entries.append(records.entry_from_record(record | {"toolchain": record}))
            device = entries[-1].key.device
            if "device_limits" in record and device not in devices:
                limits = record["device_limits"] | {"name": device}
                devices[device] = records.device_from_record(limits)
        except InputError as error:
            raise InputError(f"{name}, line {line}: {error}") from None
    return Table(entries, devices.values())


def _read_cell(column: str, cell: str, delimiter: str, is_native: bool) -> Any:
    if column in _WHOLE:
        return whole_number(unguard(cell), column)
    if column in _DECIMAL:
        return decimal(cell, column, delimiter)
    if column in _PAIRS:
        return _read_pairs(unguard(cell), lower_case=is_native or column == "device_limits")
    return parse_json(unguard(cell), column) if column == "source" else unguard(cell)


def _write_pairs(values: Mapping[str, Any]) -> str:
    # One cell rather than a column per field, since each target has fields of its own.
    texts = {name: json.dumps(value).replace(" ", "\\u0020") for name, value in values.items()}
    return " ".join(f"{name}={text}" for name, text in texts.items())


@lru_cache(maxsize=16384)
def _read_pairs(cell: str, lower_case: bool) -> dict[str, Any]:
    """Read `name=value` pairs. Without `lower_case`, only the engines' names are respelled."""
    pairs = [pair.partition("=") for pair in (cell.lower() if lower_case else cell).split()]
    try:
        return {
            _engine_spelling(name): json.loads(value if '"' in value else value.lower())
            for name, _, value in pairs
        }
    except (ValueError, RecursionError):
        raise InputError(f"expected name=value pairs, not {cell!r:.80}") from None


def _engine_spelling(name: str) -> str:
    prefix, field = ("down_", name[5:]) if name.lower().startswith("down_") else ("", name)
    return prefix + SPELLINGS[field.lower()] if field.lower() in SPELLINGS else name
