"""moetune's own table as CSV: one row per entry, safe in a spreadsheet, read back exactly."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from moetune.errors import InputError
from moetune.files.csv_rows import decimal, guard, parse_csv, unguard, whole_number
from moetune.files.text import parse_json
from moetune.formats import records
from moetune.formats.json_table import FORMAT_VERSION, check_version
from moetune.ops import find_shape
from moetune.spec import Device, Entry, Key, device_id
from moetune.spec.bulk import once_per_config
from moetune.spec.devices import cautious_device
from moetune.table import Table
from moetune.table.vocabulary import known_target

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
            target = cells["target"].lower() or Key._field_defaults["target"]
            record = {
                column: _read_cell(column, cell, file.delimiter, target)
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


def _read_cell(column: str, cell: str, delimiter: str, target: str) -> Any:
    if column in _WHOLE:
        return whole_number(unguard(cell), column)
    if column in _DECIMAL:
        return decimal(cell, column, delimiter)
    if column in _PAIRS:
        return _read_pairs(unguard(cell), None if column == "device_limits" else target)
    return parse_json(unguard(cell), column) if column == "source" else unguard(cell)


def _write_pairs(values: Mapping[str, Any]) -> str:
    # One cell rather than a column per field, since each target has fields of its own.
    texts = {name: json.dumps(value).replace(" ", "\\u0020") for name, value in values.items()}
    return " ".join(f"{name}={text}" for name, text in texts.items())


@lru_cache(maxsize=16384)
def _read_pairs(cell: str, target: str | None) -> dict[str, Any]:
    """Read `name=value` pairs: a config of this target, or with None a device's limits."""
    pairs = [pair.partition("=") for pair in (cell if target else cell.lower()).split()]
    spellings = _spellings(target) if target else {}
    try:
        return {
            spellings.get(name.lower(), name): json.loads(value if '"' in value else value.lower())
            for name, _, value in pairs
        }
    except (ValueError, RecursionError):
        raise InputError(f"expected name=value pairs, not {cell!r:.80}") from None


@lru_cache(maxsize=64)
def _spellings(target_name: str) -> dict[str, str]:
    """A target's config fields as its kernel takes them, by their names in lower case."""
    if (target := known_target(target_name)) is None:
        return {}
    fields: list[str] = []
    for op, variants in target.ops.items():  # any problem of each op shows its fields
        key = Key("", 8, 1, 256, 256, 1, target.dtypes[0], op=op, variant=variants[0])
        if shape := find_shape(key):
            with suppress(InputError):
                fields += target.config_fields(cautious_device("any"), shape)
    # A row that has values of its own for the second GEMM names them with this prefix.
    return {name.lower(): name for field in fields for name in (f"down_{field}", field)}
