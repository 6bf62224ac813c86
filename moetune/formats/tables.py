"""Files that hold one of moetune's own tables, in either format."""

import re
from pathlib import Path

from moetune.errors import InputError
from moetune.files.text import MIB, parse_json, read_text, write_atomic
from moetune.formats import csv_table, json_table
from moetune.spec.bulk import collector_paused
from moetune.table import Table

MAX_TABLE_BYTES = 256 * MIB
_LOOKS_LIKE_JSON = re.compile(r'\A\s*(\Z|\{|\[\s*[][{"])|"format"\s*:')
WRITERS = {"json": json_table.to_lines, "csv": csv_table.to_lines}


@collector_paused()
def read_table(path: str | Path) -> Table:
    """Read a JSON or CSV table. The content says which it is, not the file's name."""
    text = read_text(path, MAX_TABLE_BYTES)
    if not _LOOKS_LIKE_JSON.search(text[:4096]):
        return csv_table.from_text(text, str(path))
    document = parse_json(text, str(path))
    try:
        return json_table.from_document(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def is_database(path: Path) -> bool:
    """Whether this is an SQLite file, whatever its name."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    except OSError:
        pass  # whoever goes on to use the file reports this
    return False


def write_table(table: Table, path: str | Path, format: str = "json") -> None:
    write_atomic(path, WRITERS[format](table))
