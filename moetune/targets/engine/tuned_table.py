"""Builds the table of one tuned layer: its results, and around them what the engine had before."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from moetune.errors import IllegalConfigError
from moetune.spec import FP8_BLOCK, Config, Device, Entry, Shape, Value
from moetune.spec.versions import installed_version
from moetune.targets import get_target
from moetune.targets.engine.export_report import DEFAULT_RULE, ExportedFile
from moetune.targets.engine.installed import shipped_table
from moetune.targets.engine.names import TableName, folder_version, version_folder
from moetune.targets.engine.pins import Choice, pinned_keys
from moetune.targets.engine.table_file import EngineTable, read_rows
from moetune.targets.sglang.rules import to_rows


def tuned_files(
    shape: Shape,
    results: Sequence[Entry],
    device: Device,
    imported: Sequence[EngineTable],
    triton: str | None,
) -> list[ExportedFile]:
    """The layer's table; for SGLang, followed by that of its down GEMM."""
    latest = max(results, key=lambda entry: entry.created_at)
    engine = latest.key.target
    name = TableName.of(engine, latest.key.device, shape)
    triton = triton or latest.toolchain.triton
    tuned = {entry.key.tokens: _checked(entry, device, shape) for entry in results}

    def default(tokens: int) -> Config:
        return get_target(engine).default_config(device, shape, tokens)

    up, pinned_to = _table_before(engine, name, imported, triton)
    up_before: Choice = up.row_for if up else default
    if engine == "vllm":
        keys = pinned_keys(tuned, [up_before], up.rows if up else ())
        tables = {name: {t: tuned[t] if t in tuned else up_before(t) for t in keys}}
    else:
        # SGLang's variable hides its `_down` tables too, so they have to be pinned as well.
        down_name = replace(name, down=True)
        down = _table_before(engine, down_name, imported, triton)[0]
        down_before = down.row_for if down else up_before
        known = [tokens for table in (up, down) if table for tokens in table.rows]
        tables = {name: {}, down_name: {}}
        for t in pinned_keys(tuned, [up_before, down_before], known):
            pair = to_rows(tuned[t]) if t in tuned else (up_before(t), down_before(t))
            for rows, row in zip(tables.values(), pair, strict=True):
                rows[t] = _sglang_row(row, pair[0], shape)
    folder = table_folder(engine, triton)
    return [
        ExportedFile(EngineTable(engine, each, rows, folder), tuple(results), pinned_to)
        for each, rows in tables.items()
    ]


def table_folder(engine: str, triton: str | None) -> str:
    """SGLang's version folder. It falls back to any other, so a wrong version does no harm."""
    if engine != "sglang":
        return ""
    return version_folder(triton or installed_version("triton") or "3.6.0")


def _table_before(
    engine: str, name: TableName, imported: Sequence[EngineTable], triton: str | None
) -> tuple[EngineTable | None, str]:
    """The table that the engine reads without ours, and what to call it."""
    if tables := [table for table in imported if table.name == name]:
        # SGLang's order: the running Triton's folder, then the others from newest to oldest.
        running = (table_folder(engine, triton), "")
        first = max(tables, key=lambda t: (t.folder in running, folder_version(t.folder) or ()))
        return first, "the imported table"
    if path := shipped_table(engine, name.format(engine), triton):
        return EngineTable(engine, name, read_rows(path)[0]), "the engine's shipped table"
    return None, DEFAULT_RULE


def _checked(entry: Entry, device: Device, shape: Shape) -> Config:
    """An engine loads any row, and fails only when traffic first reaches a bad one."""
    try:
        get_target(entry.key.target).check_config(entry.config, device, shape)
    except IllegalConfigError as error:
        where = f"E={shape.experts}, F={shape.ffn}, T={entry.key.tokens}"
        raise IllegalConfigError(f"the stored config for {where} is not legal: {error}") from None
    return entry.config


def _sglang_row(row: Mapping[str, Value], up: Mapping[str, Value], shape: Shape) -> Config:
    values = {field: value for field, value in row.items() if field != "SPLIT_K"}
    # Both GEMMs share one sort of the tokens.
    if "BLOCK_SIZE_M" in up:
        values["BLOCK_SIZE_M"] = up["BLOCK_SIZE_M"]
    # One scale covers a whole tile there, so a deeper tile gives wrong output without an error.
    if shape.dtype == "fp8_block" and "BLOCK_SIZE_K" in values:
        values["BLOCK_SIZE_K"] = min(int(values["BLOCK_SIZE_K"]), FP8_BLOCK)
    return Config(values)
