"""Gathering the tables in a file or a folder tree, in whichever format each one is."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from moetune.errors import InputError
from moetune.formats.tables import is_database, read_table
from moetune.spec import GROUPED_MM, Device, Entry
from moetune.table.lookup import why_unusable
from moetune.targets.engine.importing import Skipped, is_engine_table, read_engine_tables

_SUFFIXES = (".json", ".csv", ".tsv", ".json.gz", ".csv.gz")


@dataclass
class Gathered:
    files: int = 0
    entries: list[Entry] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)  # whole files
    warnings: list[str] = field(default_factory=list)  # rows that were left out

    def add(self, path: Path, engine: str | None = None) -> None:
        """Read a file or a tree. A bad file is skipped in a tree, and refused on its own."""
        if path.is_dir():
            self._add_tree(path, engine)
        elif is_engine_table(path):
            self._add_engine_tables(path, engine)
        else:
            self._add_own_table(path)

    def _add_tree(self, top: Path, engine: str | None) -> None:
        files_before = self.files
        skipped = [s for s in self._add_engine_tables(top, engine) if is_engine_table(s.file)]
        for file in sorted(top.rglob("*")):
            if (
                file.name.lower().endswith(_SUFFIXES)
                and file.is_file()
                and not is_engine_table(file)
            ):
                try:
                    self._add_own_table(file)
                except InputError as error:
                    skipped.append(Skipped(file, str(error).removeprefix(str(file)).lstrip(":, ")))
        if self.files == files_before:
            causes = "".join(f"\n  {file}: {why}" for file, why in skipped[:10])
            raise InputError(f"{top} holds no table that can be imported{causes}")
        self.skipped += skipped

    def _add_engine_tables(self, path: Path, engine: str | None) -> list[Skipped]:
        found = read_engine_tables(path, engine)
        self.files += len(found.tables)
        self.entries += [entry for table in found.tables for entry in table.entries]
        return found.skipped

    def _add_own_table(self, path: Path) -> None:
        if is_database(path):
            raise InputError(f"{path} is a database: use `moetune merge`")
        table, now = read_table(path), time.time()
        legal, problems = [], []
        for entry in table.entries:
            key, device = entry.key, table.find_device(entry.key.device)
            # Were it stored, a config that cannot run could displace one that can.
            has_rules = key.shape or key.op == GROUPED_MM
            if device and has_rules and (why := why_unusable(entry.config, device, key)):
                problems.append(f"E={key.experts}, F={key.ffn}, T={key.tokens}: {why}")
            else:
                undated = not entry.created_at and entry.latency_us is None
                legal.append(replace(entry, created_at=now) if undated else entry)
        if problems and not legal:
            raise InputError(f"{path}: none of its configs is legal ({problems[0]})")
        if problems:
            self.warnings.append(f"{path}: left out {len(problems)} illegal rows ({problems[0]})")
        self.files += 1
        self.entries += legal
        self.devices += table.devices
