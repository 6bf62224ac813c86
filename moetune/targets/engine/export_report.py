"""What an export wrote, and what the user must do for the engine to read it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moetune.spec import Entry, Origin
from moetune.targets.engine.installed import shipped_folder
from moetune.targets.engine.names import ENGINES, folder_version
from moetune.targets.engine.table_file import EngineTable

DEFAULT_RULE = "the engine's default rule"


@dataclass(frozen=True, slots=True)
class ExportedFile:
    table: EngineTable
    results: tuple[Entry, ...] = ()  # its tuned rows; none in a file that was only imported
    pinned_to: str | None = None  # where its other rows come from

    @property
    def tuned(self) -> list[int]:
        return sorted(entry.key.tokens for entry in self.results)

    @property
    def pinned(self) -> list[int]:
        return sorted(self.table.rows.keys() - set(self.tuned)) if self.results else []


@dataclass(frozen=True, slots=True)
class EngineExport:
    engine: str
    out: Path
    files: tuple[ExportedFile, ...]

    def to_dict(self) -> dict[str, Any]:
        engine = ENGINES[self.engine]
        return {
            "format": self.engine,
            "out": str(self.out),
            "files": [str(file.table.path(self.out)) for file in self.files],
            "tuned": [
                {
                    "file": str(file.table.path(self.out)),
                    "tokens": file.tuned,
                    "pinned_tokens": file.pinned,
                    "pinned_to": file.pinned_to,
                }
                for file in self.files
                if file.results
            ],
            "environment": {engine.variable: str(self.out)},
            "backend_flag": engine.backend_flag,
            "warnings": list(self._warnings()),
        }

    def lines(self) -> list[str]:
        engine = ENGINES[self.engine]
        lines = [
            f"Wrote {file.table.path(self.out)}\n  {len(file.tuned)} tuned rows, and"
            f" {len(file.pinned)} that pin other batch sizes to {file.pinned_to}"
            for file in self.files
            if file.results
        ]
        if copied := sum(not file.results for file in self.files):
            lines.append(f"Wrote {copied} imported table{'s' * (copied > 1)} into {self.out}")
        return [
            *lines,
            f"Restart {engine.title} with this variable and this flag:",
            f"  export {engine.variable}={shlex.quote(str(self.out))}",
            f"  {engine.backend_flag}",
            f'Its log should then say "{engine.success_log}".',
            *(f"warning: {warning}" for warning in self._warnings()),
        ]

    def _warnings(self) -> Iterator[str]:
        engine, shipped = ENGINES[self.engine], shipped_folder(self.engine)
        if self.engine == "sglang":
            yield (
                f"{engine.variable} hides all the tables that SGLang ships; to keep them for other"
                f" layers, run `moetune import {shipped or 'sglang/' + engine.package_folder}`"
                " and export again"
            )
            yield from self._sglang_warnings()
        if shipped is None and any(file.pinned_to == DEFAULT_RULE for file in self.files):
            yield (
                f"{engine.title} is not installed here, so untuned ranges follow its default rule;"
                " if it ships a table for this layer, import that and export again"
            )
        if any(entry.origin is Origin.REPLAYED for file in self.files for entry in file.results):
            yield "some rows were replayed from a recorded sweep, not measured on your GPU"

    def _sglang_warnings(self) -> Iterator[str]:
        written = {file.table.path(self.out) for file in self.files}
        folders = sorted((self.out / "configs").glob("triton_*"))
        for folder in folders:
            if folder_version(folder.name) is None:
                yield f"remove {folder}: SGLang fails on a version folder with such a name"
        for file in self.files:
            path, name = file.table.path(self.out), file.table.name
            if file.results and not name.down:
                rivals = (
                    folder / text
                    for folder in folders
                    for text in (path.name, f"{path.stem}_down.json")
                )
                for rival in rivals:
                    if rival not in written and rival.exists():
                        yield f"remove {rival}: SGLang may read it in place of the tuned rows"
            depths = [row.get("BLOCK_SIZE_K", 0) for row in file.table.rows.values()]
            if name.block_shape and any(int(depth) > name.block_shape[1] for depth in depths):
                yield (
                    f"the imported {path.name} has a BLOCK_SIZE_K above its block size, with which"
                    " SGLang computes wrong output; tune that layer"
                )
