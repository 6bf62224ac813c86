"""Gathering the tables in a file or a folder tree, in whichever format each one is."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from moetune.errors import InputError
from moetune.formats.tables import is_database, read_table
from moetune.spec import Config, Device, Entry, Key, Toolchain
from moetune.table import Table
from moetune.table.toolchains import release_of, slot_of
from moetune.table.verdicts import why_unusable
from moetune.table.vocabulary import is_known
from moetune.targets.table_files import TableFiles
from moetune.targets.table_owners import is_target_table, owner_of

_SUFFIXES = (".json", ".csv", ".tsv", ".json.gz", ".csv.gz")


class Skipped(NamedTuple):
    file: Path
    reason: str


# The first file of each name in a tree, and its rows.
_Seen = dict[Key, tuple[Path, list[tuple[int, Config]]]]


@dataclass
class Gathered:
    owner: TableFiles | None = None  # of every target's table; by default each file's path tells
    files: int = 0
    entries: list[Entry] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)  # whole files
    warnings: list[str] = field(default_factory=list)  # of rows that were left out, or unused

    def add(self, path: Path) -> None:
        """Read a file or a tree. A bad file is skipped in a tree, and refused on its own."""
        if path.is_dir():
            self._add_tree(path)
        elif is_target_table(path):
            self._add_target_table(path, {})
        else:
            self._add_own_table(path)

    def _add_tree(self, top: Path) -> None:
        files_before = self.files
        seen: _Seen = {}
        skipped = []
        for file in filter(Path.is_file, sorted(top.rglob("*"))):
            try:
                if is_target_table(file):
                    self._add_target_table(file, seen)
                elif file.name.lower().endswith(_SUFFIXES):
                    self._add_own_table(file)
            except InputError as error:
                skipped.append(Skipped(file, str(error).removeprefix(str(file)).lstrip(":, ")))
        if self.files == files_before:
            causes = "".join(f"\n  {file}: {why}" for file, why in skipped[:10])
            raise InputError(f"{top} holds no table that can be imported{causes}")
        self.skipped += skipped

    def _add_target_table(self, path: Path, seen: _Seen) -> None:
        entries = (self.owner or owner_of(path)).read(path)
        rows = [(entry.key.tokens, entry.config) for entry in entries]
        # A kernel reads one file of a name, so the rows of two must not be mixed in the store.
        first_path, first_rows = seen.setdefault(entries[0].key.layer, (path, rows))
        if first_rows != rows:
            raise InputError(f"{first_path} has the same name and other rows")
        self.files += 1
        self.entries += entries

    def _add_own_table(self, path: Path) -> None:
        if is_database(path):
            raise InputError(f"{path} is a database: use `moetune merge`")
        table, now = read_table(path), time.time()
        legal, problems = [], []
        for entry in table.entries:
            key, device = entry.key, table.find_device(entry.key.device)
            # Were it stored, a config that cannot run could displace one that can. A later
            # release's row is kept unjudged.
            if (
                device
                and entry.origin.is_known
                and (why := why_unusable(entry.config, device, key))
            ):
                problems.append(f"E={key.experts}, F={key.ffn}, T={key.tokens}: {why}")
            else:
                undated = not entry.created_at and entry.latency_us is None
                legal.append(replace(entry, created_at=now) if undated else entry)
        if problems and not legal:
            raise InputError(f"{path}: none of its configs is legal ({problems[0]})")
        if problems:
            self.warnings.append(f"{path}: left out {len(problems)} illegal rows ({problems[0]})")
        if unknown := sum(not is_known(entry.key, entry.origin) for entry in legal):
            self.warnings.append(
                f"{path}: kept {unknown:,} row{'s' * (unknown > 1)} with a value that this moetune"
                " does not know; such rows are passed on, and answer no lookup"
            )
        self.files += 1
        self.entries += legal
        self.devices += table.devices


def for_every_release(entries: Sequence[Entry], read_stored: Callable[[], Table]) -> list[Entry]:
    """Copies of the rows written by hand, one for each release that has a row of their key.

    Such a row has no time and names no Triton, so it would otherwise replace nobody's config.
    """
    by_hand = {
        row.key.identity: row
        for row in entries
        if row.key.hidden is not None and row.latency_us is None and not release_of(row)
    }
    offered = set(map(slot_of, entries)) if by_hand else set()
    return [
        replace(by_hand[stored.key.identity], toolchain=Toolchain(stored.toolchain.triton))
        for stored in (read_stored().entries if by_hand else ())
        if stored.key.identity in by_hand and slot_of(stored) not in offered
    ]
