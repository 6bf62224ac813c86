"""Reads vLLM's and SGLang's tuning tables, from one file or a folder tree."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from moetune.errors import InputError
from moetune.spec import Entry, Key, check_choice
from moetune.targets.engine.names import ENGINES, TableName, folder_version
from moetune.targets.engine.table_file import EngineTable, check_table_name, read_rows


class ImportedTable(NamedTuple):
    path: Path
    engine: str
    entries: list[Entry]


class Skipped(NamedTuple):
    file: Path
    reason: str


@dataclass(frozen=True, slots=True)
class EngineImport:
    tables: list[ImportedTable] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def read_engine_tables(path: Path, engine: str | None = None) -> EngineImport:
    """A table, or all below a folder, where each other JSON file is skipped with a reason."""
    if engine is not None:
        check_choice("engine", engine, tuple(ENGINES))
    found, is_folder = EngineImport(), path.is_dir()
    first: dict[Key, ImportedTable] = {}
    files = (f for f in sorted(path.rglob("*.[jJ][sS][oO][nN]")) if f.is_file())
    for file in files if is_folder else [path]:
        try:
            entries = read_engine_table(file, engine)
        except InputError as error:
            if not is_folder:
                raise
            found.skipped.append(Skipped(file, str(error).removeprefix(str(file)).lstrip(": ")))
            continue
        table = ImportedTable(file, entries[0].key.target, entries)
        # Engines never merge two files of one name, so neither may their rows be.
        twin = first.setdefault(entries[0].key.layer, table)
        if _rows(twin) == _rows(table):
            found.tables.append(table)
        else:
            found.skipped.append(Skipped(file, f"{twin.path} has the same name and other rows"))
    return found


def _rows(table: ImportedTable) -> list[object]:
    return [(entry.key.tokens, entry.config) for entry in table.entries]


def is_engine_table(path: Path) -> bool:
    """Whether the file is named like an engine's table. Its content does not say."""
    return TableName.parse(unquote(path.name)) is not None


def read_engine_table(path: Path, engine: str | None = None) -> list[Entry]:
    """One table's rows, as imported entries with no H and no top-k."""
    # Browsers save a downloaded table under its percent-encoded name.
    text = unquote(path.name)
    name = TableName.parse(text)
    if name is None:
        raise InputError(f"{path}: not named like an engine's table (E=...,N=...,device_name=...)")
    try:
        check_table_name(name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    rows, tag = read_rows(path)
    folders = [folder.name for folder in path.absolute().parents]
    version_folder = folders[0] if folder_version(folders[0]) else ""
    if engine is not None:
        check_choice("engine", engine, tuple(ENGINES))
    elif version_folder or name.per_channel or (name.block_shape and ", " in text):
        engine = "sglang"
    elif tag or name.block_shape:
        engine = "vllm"
    else:
        engine = next((folder.lower() for folder in folders if folder.lower() in ENGINES), "vllm")
    table = EngineTable(engine, name, rows, version_folder if engine == "sglang" else "", tag)
    return table.to_entries(time.time())
