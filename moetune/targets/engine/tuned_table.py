"""Builds the tables of one tuned layer: its results, and around them what the engine had before."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Entry, Shape
from moetune.targets.engine.export_report import DEFAULT_RULE, ExportedFile
from moetune.targets.engine.table import EngineTable, read_rows
from moetune.targets.engine.table_name import TableName

if TYPE_CHECKING:
    from moetune.targets.engine.table_files import EngineTableFiles

Rows = dict[int, Config]  # by token count


class TunedLayer:
    """One layer's results on one device, and the tables that they will replace."""

    def __init__(
        self,
        files: "EngineTableFiles",
        shape: Shape,
        results: Sequence[Entry],
        device: Device,
        imported: Sequence[EngineTable],
        triton: str | None,
    ) -> None:
        latest = max(results, key=lambda entry: entry.created_at)
        self._files, self._device, self._imported = files, device, imported
        self._results, self._triton = tuple(results), triton or latest.toolchain.triton
        self.shape = shape
        self.name = files.table_name(latest.key.device, shape)
        self.tuned: Rows = {entry.key.tokens: self._checked(entry) for entry in results}

    def default(self, tokens: int) -> Config:
        return self._files.target.default_config(self._device, self.shape, tokens)

    def table_before(self, name: TableName) -> EngineTable | None:
        """The table of this name that the engine reads without ours."""
        if tables := [table for table in self._imported if table.name == name]:
            return self._files.first_read(tables, self._triton)
        path = self._files.shipped_table(self._files.spell(name), self._triton)
        return EngineTable(name, read_rows(path)[0]) if path else None

    def exported_files(self) -> list[ExportedFile]:
        """The layer's main table, then any others that the engine needs for it."""
        folder, filled_from = self._files.version_folder(self._triton), self._filler_source()
        return [
            ExportedFile(EngineTable(name, rows, folder), self._results, filled_from)
            for name, rows in self._files.layer_tables(self).items()
        ]

    def _filler_source(self) -> str:
        if any(table.name == self.name for table in self._imported):
            return "the imported table"
        return "the engine's shipped table" if self.table_before(self.name) else DEFAULT_RULE

    def _checked(self, entry: Entry) -> Config:
        """An engine loads any row, and fails only when traffic first reaches a bad one."""
        if why := self._files.target.why_illegal(entry.config, self._device, self.shape):
            where = f"E={self.shape.experts}, F={self.shape.ffn}, T={entry.key.tokens}"
            raise IllegalConfigError(f"the stored config for {where} is not legal: {why}")
        return entry.config
