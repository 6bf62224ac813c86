"""SGLang's tables: for each layer one file, and maybe a second for the down GEMM."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moetune.spec import Config, Device, Shape, Value
from moetune.spec.sizes import cdiv
from moetune.spec.versions import installed_version
from moetune.targets.engine.export_report import ExportedFile
from moetune.targets.engine.filler_rows import keys_with_fillers
from moetune.targets.engine.formats import group_size
from moetune.targets.engine.launch import is_amd
from moetune.targets.engine.table import EngineTable
from moetune.targets.engine.table_files import (
    UNKNOWN_KERNEL,
    EngineTableFiles,
    checked_name,
    saved_name,
)
from moetune.targets.engine.table_name import TableName
from moetune.targets.engine.tuned_table import Rows, TunedLayer
from moetune.targets.engine.warning_line import has_spaced_block
from moetune.targets.sglang.folders import folder_name, folder_version
from moetune.targets.sglang.rules import takes_sorted_rows, to_rows
from moetune.targets.sglang.sharding import SHARDING
from moetune.targets.table_files import Claim
from moetune.weights import CHANNEL_INT8

# Older releases word their warning as vLLM does, so the path counts as well.
_OWN_WARNING = re.compile(r"MoE ?kernel ?config|sglang/srt/|configs/triton_[0-9]")
_PACKED = "int4_w4a16"  # its N counts bytes, which hold two weights each


class SglangTableFiles(EngineTableFiles):
    variable = "SGLANG_MOE_CONFIG_DIR"
    backend_flag = "--moe-runner-backend triton"
    success_log = "Using MoE kernel config from"
    block_separator = ", "
    takes_version_tag = False

    def spell_device(self, name: str) -> str:
        return name.replace(" ", "_")

    def name_for_word(self, experts: int, ffn: int, device: str, dtype: str) -> TableName | None:
        if dtype == "mxfp4":  # widened to 16 bits at load, and padded
            return TableName(experts, 64 * cdiv(ffn, 64), device)
        name = TableName.of_key_dtype(experts, ffn, device, dtype)
        if name is None or name.dtype == "fp8_w8a16":
            return None
        return replace(name, ffn=cdiv(ffn, 2)) if name.dtype == _PACKED else name

    def layer_width(self, name: TableName) -> int:
        return 2 * name.ffn if name.dtype == _PACKED else name.ffn

    def rival_kernel(self, name: TableName, device: Device, shape: Shape | None) -> str | None:
        if is_amd(device):
            return None
        if not device.capability:
            return UNKNOWN_KERNEL
        if name.dtype in (_PACKED, "int8_w8a16"):
            is_blackwell = name.dtype == _PACKED and device.capability in range(100, 110)
            return "Marlin" + " (unless the checkpoint is from compressed-tensors)" * is_blackwell
        if name.dtype == "int8_w8a8":
            return None
        # It chooses by the model's class: most on B200 and its kin, and Nemotron-H from Ada on.
        is_nemotron = shape is not None and not shape.gated and device.capability >= 89
        return "FlashInfer" if device.capability in range(100, 110) or is_nemotron else None

    def path(self, table: EngineTable, root: Path) -> Path:
        return root / "configs" / table.folder / self.spell(table.name)

    def version_folder(self, triton: str | None) -> str:
        # SGLang falls back to any other folder, so a wrong version does no harm.
        return folder_name(triton or installed_version("triton") or "3.6.0")

    def triton_of_folder(self, folder: str) -> str | None:
        return ".".join(map(str, folder_version(folder))) or None

    def first_read(self, tables: Sequence[EngineTable], triton: str | None) -> EngineTable:
        # A table that came from no version folder would be exported into the running Triton's.
        running = (self.version_folder(triton), "")
        return max(tables, key=lambda t: (t.folder in running, folder_version(t.folder)))

    def searched_folders(self, root: Path, triton: str | None) -> list[Path]:
        """The running Triton's folder, then the others from newest to oldest."""
        folders = [folder for folder in root.iterdir() if folder_version(folder.name)]
        folders.sort(key=lambda folder: folder_version(folder.name), reverse=True)
        triton = triton or installed_version("triton")
        return [root / folder_name(triton), *folders] if triton else folders

    def claim(self, path: Path) -> Claim:
        in_version_folder = folder_version(path.absolute().parent.name)
        own_name = checked_name(path).per_channel or has_spaced_block(saved_name(path))
        return Claim.CERTAIN if in_version_folder or own_name else Claim.POSSIBLE

    def claim_warning(self, line: str, name: TableName) -> Claim:
        if _OWN_WARNING.search(line) or name.per_channel:
            return Claim.CERTAIN
        return Claim.LIKELY if has_spaced_block(line) else Claim.POSSIBLE

    def layer_tables(self, layer: TunedLayer) -> dict[TableName, Rows]:
        # The variable hides SGLang's own `_down` table too, so that needs filler rows as well.
        down_name = replace(layer.name, down=True)
        up, down = layer.table_before(layer.name), layer.table_before(down_name)
        up_before = up.row_for if up else layer.default
        down_before = down.row_for if down else up_before
        known = [tokens for table in (up, down) if table for tokens in table.rows]
        up_rows, down_rows = {}, {}
        for tokens in keys_with_fillers(layer.tuned, [up_before, down_before], known):
            up_row: Mapping[str, Value]
            down_row: Mapping[str, Value]
            if tokens in layer.tuned:
                up_row, down_row = to_rows(layer.tuned[tokens])
            else:
                up_row, down_row = up_before(tokens), down_before(tokens)
            up_rows[tokens] = _safe_row(up_row, up_row, layer.shape)
            down_rows[tokens] = _safe_row(down_row, up_row, layer.shape)
            if down_row.get("USE_TMA") and not takes_sorted_rows(layer.shape):
                down_rows[tokens] |= {"USE_TMA": False}
        return {layer.name: up_rows, down_name: down_rows}

    def export_warnings(self, out: Path, written: Sequence[ExportedFile]) -> Iterator[str]:
        shipped = self.shipped_folder() or f"sglang/{self.target.package.tables_folder}"
        yield (
            f"{self.variable} hides all the tables that SGLang ships; to keep them for other"
            f" layers, run `moetune import {shipped}` and export again"
        )
        dtypes = {file.tuned_dtype for file in written}
        if any(map(group_size, dtypes)):
            yield (
                "a GPTQ or AWQ checkpoint reaches SGLang's Triton kernel through --quantization"
                " moe_wna16, and one from compressed-tensors only if it is symmetric int4 in"
                " groups of 32 or 128"
            )
        if CHANNEL_INT8.name in dtypes:
            yield "SGLang loads int8 experts from compressed-tensors with --quantization w8a8_int8"
        folders = sorted((out / "configs").glob("triton_*"))
        for folder in folders:
            if not folder_version(folder.name):
                yield f"remove {folder}: SGLang fails on a version folder with such a name"
        paths = {self.path(file.table, out) for file in written}
        for file in written:
            name = file.table.name
            if file.results and not name.down:
                for rival in self._files_of_layer(name, folders):
                    if rival not in paths:
                        yield f"remove {rival}: SGLang may read it in place of the tuned rows"
            if _has_too_deep_tile(file.table):
                yield (
                    f"the imported {self.spell(name)} has a BLOCK_SIZE_K above its block size,"
                    " with which SGLang computes wrong output; tune that layer"
                )

    def _files_of_layer(self, name: TableName, folders: Sequence[Path]) -> list[Path]:
        names = self.spell(name), self.spell(replace(name, down=True))
        return [folder / text for folder in folders for text in names if (folder / text).exists()]


def _has_too_deep_tile(table: EngineTable) -> bool:
    block = table.name.block_shape
    depths = (int(row.get("BLOCK_SIZE_K", 0)) for row in table.rows.values())
    return block is not None and any(depth > block[1] for depth in depths)


def _safe_row(row: Mapping[str, Value], up: Mapping[str, Value], shape: Shape) -> Config:
    """A row that SGLang can launch, and computes rightly, beside this row of the up GEMM."""
    values = {field: value for field, value in row.items() if field != "SPLIT_K"}
    # Both GEMMs share one sort of the tokens.
    if "BLOCK_SIZE_M" in up:
        values["BLOCK_SIZE_M"] = up["BLOCK_SIZE_M"]
    # One scale covers a whole tile, so a deeper tile gives wrong output without an error.
    if (block := SHARDING.fp8_block(shape)) and "BLOCK_SIZE_K" in values:
        values["BLOCK_SIZE_K"] = min(int(values["BLOCK_SIZE_K"]), block[1])
    return Config(values)
