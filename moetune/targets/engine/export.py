"""Writes stored results as the files that vLLM and SGLang read."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from moetune.errors import InputError
from moetune.files.text import MIB, write_atomic
from moetune.spec import GROUPED_MM, Device, Entry, Key, Shape, check_choice, device_id
from moetune.spec.devices import cautious_device, find_device
from moetune.targets.engine.export_report import EngineExport, ExportedFile
from moetune.targets.engine.names import ENGINES, TableName, spell_device
from moetune.targets.engine.table_file import EngineTable
from moetune.targets.engine.tuned_table import table_folder, tuned_files

# What can differ between layers that share a file name, and the flag that picks one.
_CHOOSERS = {
    "hidden": "--hidden", "top_k": "--top-k", "dtype": "--dtype", "activation": "--activation",
    "routing": "--routing", "device": "--device",
}  # fmt: skip
# The imported tables that may serve a dtype, where that is not just its own.
_FILE_DTYPES = {
    "fp16": ("bf16",),
    "fp8_block": ("fp8_block", "fp8_w8a8_block64x64", "fp8_w8a8_block32x32"),
}


def export_engine_tables(
    entries: Iterable[Entry],
    engine: str,
    out: Path,
    *,
    devices: Iterable[Device] = (),
    triton: str | None = None,
) -> EngineExport:
    """Write `engine`'s tables into the folder `out`, or refuse before writing any.

    `triton` is the server's Triton version, which names SGLang's folder; by default it is the
    version under which the results were measured.
    """
    check_choice("engine", engine, tuple(ENGINES))
    if not out.is_dir() and (out.exists() or TableName.parse(out.name)):
        raise InputError(f"{out} names a file; {ENGINES[engine].title}'s tables go into a folder")
    tuned, imported = _group(list(entries), engine)
    limits = {device_id(device.name): device for device in devices}
    files: dict[Path, ExportedFile] = {}
    replaced = set()
    for shape, results in tuned:
        gpu = results[0].key.device
        # A config that was measured on a GPU fits it, even if its limits are not known here.
        unknown = replace(cautious_device(gpu), smem_bytes=MIB)
        device = limits.get(device_id(gpu)) or find_device(gpu) or unknown
        up, *others = tuned_files(shape, results, device, imported, triton)
        for file in (up, *others):
            replaced.add(file.table.name)
            path = file.table.path(out)
            # A `_down` table that repeats the other is needed only to overwrite an earlier one.
            if file is up or file.table.rows != up.table.rows or os.path.lexists(path):
                files[path] = file
    for table in imported:
        # A copy of a tuned table in another version folder could be found before it.
        if table.name not in replaced:
            folder = table.folder or table_folder(engine, triton or table.triton)
            placed = replace(table, folder=folder)
            files[placed.path(out)] = ExportedFile(placed)
    for path, file in files.items():
        write_atomic(path, file.table.to_text())
    return EngineExport(engine, out.absolute(), tuple(files.values()))


def choose(entries: Iterable[Entry], **wanted: int | str | None) -> list[Entry]:
    """The entries whose keys have the `wanted` fields, with the imported rows for their files."""
    return [
        entry
        for entry in entries
        if all(
            value is None or has_value(entry.key, field, value) for field, value in wanted.items()
        )
    ]


def has_value(key: Key, field: str, value: int | str) -> bool:
    """Whether a key fits a filter. An imported file fits every layer that would read it."""
    whole_file = key.hidden is None and key.target in ENGINES
    if field == "device":
        alias = spell_device(key.target, str(value)) if whole_file else str(value)
        return device_id(key.device) in (device_id(alias), device_id(str(value)))
    if whole_file and field == "op":
        return value == "experts"
    if whole_file and field not in ("experts", "ffn", "target"):
        return field != "dtype" or key.dtype in _FILE_DTYPES.get(str(value), (value,))
    return bool(getattr(key, field) == value)


def _group(
    entries: Sequence[Entry], engine: str
) -> tuple[list[tuple[Shape, list[Entry]]], list[EngineTable]]:
    """The results for each file name, and the imported files."""
    layers: dict[Key, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.key.target == engine and entry.key.op != GROUPED_MM:
            layers[entry.key.layer].append(entry)
    if not layers:
        raise InputError(_nothing_to_export(entries, engine))
    named: dict[TableName, list[tuple[Shape, list[Entry]]]] = defaultdict(list)
    imported = []
    for rows in layers.values():
        if shape := rows[0].key.shape:
            named[TableName.of(engine, rows[0].key.device, shape)].append((shape, rows))
        else:
            imported.append(EngineTable.from_entries(rows))
    for name, rivals in named.items():
        if len(rivals) > 1:
            raise InputError(_collision(name.format(engine), [rows[0].key for _, rows in rivals]))
    return [rivals[0] for rivals in named.values()], imported


def _nothing_to_export(entries: Sequence[Entry], engine: str) -> str:
    message = f"nothing to export: no stored result is for {ENGINES[engine].title}'s kernel"
    if others := sorted({entry.key.target for entry in entries}):
        message += f" ({' and '.join(others)} configs are valid only for their own kernel)"
    return f"{message}; run `moetune tune --target {engine}`, or `moetune import --engine {engine}`"


def _collision(file_name: str, keys: Sequence[Key]) -> str:
    fields = [field for field in _CHOOSERS if len({getattr(key, field) for key in keys}) > 1]
    options = sorted(
        " ".join(f"{_CHOOSERS[field]} {getattr(key, field)!r}" for field in fields) for key in keys
    )
    return (
        f"{len(keys)} stored shapes map to one file name, {file_name}; choose one with: "
        + ", or ".join(options)
    )
