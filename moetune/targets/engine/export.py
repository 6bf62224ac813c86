"""Writes stored results as the files that an engine reads."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from moetune.errors import InputError
from moetune.files.text import MIB, write_atomic
from moetune.ops import find_shape, shape_of
from moetune.spec import ACTIVATIONS, EXPERTS, Device, Entry, Key, Origin, Shape, device_id
from moetune.spec.devices import cautious_device, find_device
from moetune.targets.engine.export_report import DEFAULT_RULE, EngineExport, ExportedFile
from moetune.targets.engine.table import DOWN_OP, EngineTable, source_name
from moetune.targets.engine.table_name import TableName
from moetune.targets.engine.tuned_table import TunedLayer

if TYPE_CHECKING:
    from moetune.targets.engine.table_files import EngineTableFiles

# What can differ between layers that share a file name. Each has a flag.
_UNNAMED_FIELDS = ("hidden", "top_k", "dtype", "activation", "routing", "variant", "device")

_Results = tuple[Shape, list[Entry]]  # of one layer


def export_tables(
    files: "EngineTableFiles",
    entries: Sequence[Entry],
    out: Path,
    devices: Iterable[Device],
    triton: str | None,
) -> EngineExport:
    if not out.is_dir() and (out.exists() or TableName.parse(out.name)):
        raise InputError(f"{out} names a file; {files.target.title}'s tables go into a folder")
    usable, left_out = _usable_rows(files, entries)
    tuned, imported = _group(files, usable)
    limits = {device_id(device.name): device for device in devices}
    planned: dict[Path, ExportedFile] = {}
    replaced = set()
    rivals = set()
    for shape, results in tuned:
        device = _limits(results[0].key.device, limits)
        main, *others = TunedLayer(files, shape, results, device, imported, triton).exported_files()
        rivals.add(files.rival_kernel(main.table.name, device, shape))
        for file in (main, *others):
            replaced.add(file.table.name)
            path = files.path(file.table, out)
            # A table that repeats the main one is needed only to overwrite an earlier export's.
            if file is main or file.table.rows != main.table.rows or os.path.lexists(path):
                planned[path] = file
    for table in imported:
        # A copy of a tuned table in another version folder could be found before it.
        if table.name not in replaced:
            folder = table.folder or files.version_folder(triton or table.triton)
            placed = replace(table, folder=folder)
            planned[files.path(placed, out)] = ExportedFile(placed)
    if not tuned:
        names = (table.name for table in imported)
        rivals = {files.rival_kernel(name, _limits(name.device, limits), None) for name in names}
    for path, file in planned.items():
        write_atomic(path, file.table.to_text(files.takes_version_tag))
    out, written = out.absolute(), tuple(planned.values())
    warnings = (*files.export_warnings(out, written), *_warnings(files, written), *left_out)
    return EngineExport(files, out, written, warnings, tuple(sorted(filter(None, rivals))))


def _limits(gpu: str, stored: dict[str, Device]) -> Device:
    # A config that was measured on a GPU fits it, even if its limits are not known here.
    unknown = replace(cautious_device(gpu), smem_bytes=MIB)
    return stored.get(device_id(gpu)) or find_device(gpu) or unknown


def _usable_rows(
    files: "EngineTableFiles", entries: Sequence[Entry]
) -> tuple[list[Entry], list[str]]:
    """The rows that may go into this engine's tables, and a sentence on each kind that may not."""
    target = files.target
    usable = []
    unknown: Counter[str] = Counter()
    for entry in entries:
        if entry.key.target != target.name:
            continue
        if value := _unknown_value(files, entry):
            unknown[value] += 1
        else:
            usable.append(entry)
    left_out = [
        f"left out {count:,} row{'s' * (count > 1)} with the {value}, which this release of"
        f" moetune does not know for {target.title}"
        for value, count in unknown.items()
    ]
    if not usable:
        raise InputError(f"nothing to export: {'; '.join(left_out) or _why_none(files, entries)}")
    return usable, left_out


def _unknown_value(files: "EngineTableFiles", entry: Entry) -> str | None:
    """A later release's row may be for another computation, which an engine could not tell."""
    key = entry.key
    if not entry.origin.is_known:
        return f"origin {str(entry.origin)!r}"
    if key.op not in (EXPERTS, DOWN_OP):
        return f"op {key.op!r}"
    if key.activation not in ACTIVATIONS:
        return f"activation {key.activation!r}"
    if key.variant not in files.target.ops[EXPERTS] and not files.triton_of_folder(key.variant):
        return f"variant {key.variant!r}"
    if key.dtype in files.target.dtypes:
        return None
    # An imported file goes back as it came, whatever its dtype.
    name = source_name(entry)
    is_imported = name is not None and name.key_dtype == key.dtype and find_shape(key) is None
    return None if is_imported else f"dtype {key.dtype!r}"


def _why_none(files: "EngineTableFiles", entries: Sequence[Entry]) -> str:
    name = files.target.name
    message = f"no stored result is for {files.target.title}'s kernel"
    if others := sorted({entry.key.target for entry in entries}):
        message += f" ({' and '.join(others)} configs are valid only for their own kernel)"
    return f"{message}; run `moetune tune --target {name}`, or `moetune import --engine {name}`"


def _group(
    files: "EngineTableFiles", entries: Sequence[Entry]
) -> tuple[list[_Results], list[EngineTable]]:
    """The results for each file name, and the imported files."""
    layers: dict[Key, list[Entry]] = defaultdict(list)
    for entry in entries:
        layers[entry.key.layer].append(entry)
    named: dict[TableName, list[_Results]] = defaultdict(list)
    imported = []
    for rows in layers.values():
        if shape := find_shape(rows[0].key):
            named[files.table_name(rows[0].key.device, shape)].append((shape, rows))
        else:
            imported.append(EngineTable.from_entries(rows))
    for name, rivals in named.items():
        if len(rivals) > 1:
            raise InputError(_collision(files.spell(name), [rows[0].key for _, rows in rivals]))
    return [rivals[0] for rivals in named.values()], imported


def _collision(file_name: str, keys: Sequence[Key]) -> str:
    fields = [field for field in _UNNAMED_FIELDS if len({getattr(key, field) for key in keys}) > 1]
    options = sorted(" ".join(_flag(key, field) for field in fields) for key in keys)
    return (
        f"{len(keys)} stored shapes map to one file name, {file_name}; choose one with: "
        + ", or ".join(options)
    )


def _flag(key: Key, field: str) -> str:
    if field == "variant":
        return f"--ep {shape_of(key).ep_size}"
    return f"--{field.replace('_', '-')} {getattr(key, field)!r}"


def _warnings(files: "EngineTableFiles", written: Sequence[ExportedFile]) -> Iterator[str]:
    if files.shipped_folder() is None and any(f.filled_from == DEFAULT_RULE for f in written):
        yield (
            f"{files.target.title} is not installed here, so untuned ranges follow its default"
            " rule; if it ships a table for this layer, import that and export again"
        )
    if any(entry.origin == Origin.REPLAYED for file in written for entry in file.results):
        yield "some rows were replayed from a recorded sweep, not measured on your GPU"
