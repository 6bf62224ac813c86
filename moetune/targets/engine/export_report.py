"""What an export wrote, and what the user must do for the engine to read it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moetune.spec import Entry
from moetune.targets.engine.table import EngineTable
from moetune.weights import BUILT_IN

if TYPE_CHECKING:
    from moetune.targets.engine.table_files import EngineTableFiles

DEFAULT_RULE = "the engine's default rule"


def unread_table(engine: "EngineTableFiles", rival_kernels: Sequence[str]) -> str:
    return (
        f"{engine.target.title} is likely to run {' or '.join(rival_kernels)} for this layer. The"
        f" table is then read only if you force the Triton kernel with {engine.backend_flag}, and"
        " that may be slower than the default: measure both"
    )


@dataclass(frozen=True, slots=True)
class ExportedFile:
    table: EngineTable
    results: tuple[Entry, ...] = ()  # its tuned rows; none in a file that was only imported
    filled_from: str | None = None  # where its other rows, the filler rows, come from

    @property
    def tuned_tokens(self) -> list[int]:
        return sorted(entry.key.tokens for entry in self.results)

    @property
    def tuned_dtype(self) -> str:
        """Empty for a file that was only imported."""
        return self.results[0].key.dtype if self.results else ""

    @property
    def filler_tokens(self) -> list[int]:
        return sorted(self.table.rows.keys() - set(self.tuned_tokens))


@dataclass(frozen=True, slots=True)
class EngineExport:
    engine: "EngineTableFiles"
    out: Path
    files: tuple[ExportedFile, ...]
    table_warnings: tuple[str, ...]
    rival_kernels: tuple[str, ...]  # what the engine runs for these layers in place of Triton's

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self.rival_kernels:
            return self.table_warnings
        unread = unread_table(self.engine, self.rival_kernels)
        native = {weights.name for weights in BUILT_IN}
        if all(row.key.dtype in native for file in self.files for row in file.results):
            unread += ". MOETUNE_PLUGIN=kernels runs moetune's own kernels instead"
        return unread, *self.table_warnings

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": self.engine.target.name,
            "out": str(self.out),
            "files": [self._path(file) for file in self.files],
            "tuned": [
                {
                    "file": self._path(file),
                    "tokens": file.tuned_tokens,
                    "pinned_tokens": file.filler_tokens,  # released programs read these two keys
                    "pinned_to": file.filled_from,
                }
                for file in self.files
                if file.results
            ],
            "environment": {self.engine.variable: str(self.out)},
            "backend_flag": self.engine.backend_flag,
            "triton_is_default": not self.rival_kernels,
            "warnings": list(self.warnings),
        }

    def lines(self) -> list[str]:
        engine = self.engine
        lines = [
            f"Wrote {self._path(file)}\n  {len(file.tuned_tokens)} tuned rows, and"
            f" {len(file.filler_tokens)} filler rows that leave other batch sizes to"
            f" {file.filled_from}"
            for file in self.files
            if file.results
        ]
        if copied := sum(not file.results for file in self.files):
            lines.append(f"Wrote {copied} imported table{'s' * (copied > 1)} into {self.out}")
        flags = [] if self.rival_kernels else [f"  {engine.backend_flag}"]
        return [
            *lines,
            f"Restart {engine.target.title} with this variable{' and this flag' * len(flags)}:",
            f"  export {engine.variable}={shlex.quote(str(self.out))}",
            *flags,
            f'When it reads a table, its log says "{engine.success_log}".',
            *(f"warning: {warning}" for warning in self.warnings),
        ]

    def _path(self, file: ExportedFile) -> str:
        return str(self.engine.path(file.table, self.out))
