"""`tune --save-dir`: the target's own table files for the layers that were just tuned."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from moetune.errors import InputError
from moetune.spec import Entry, Run
from moetune.targets import load_target
from moetune.targets.row_filter import choose
from moetune.targets.table_files import Export
from moetune.targets.table_owners import load_table_files, table_owners


def check_save_dir(folder: Path, targets: Iterable[str]) -> None:
    """Refuse, before any tuning, what `save_tables` could not write."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--save-dir must be a folder, and {folder} is a file")
    if any(load_target(target).table_files is None for target in targets):
        names = " or ".join(table_owners())
        raise InputError(f"--save-dir writes an engine's table: add --target {names}")


def save_tables(folder: Path, runs: Sequence[Run], stored: Sequence[Entry]) -> Export:
    """A file holds all of a layer's `stored` token counts, also those that earlier runs tuned."""
    entries = [
        entry for run in runs for entry in choose(stored, device=run.device.name, **_layer(run))
    ]
    files = load_table_files(runs[0].target)
    return files.export(dict.fromkeys(entries), folder, devices=[run.device for run in runs])


def _layer(run: Run) -> dict[str, int | str]:
    return {**asdict(run.shape), "variant": run.shape.variant, "routing": run.routing}
