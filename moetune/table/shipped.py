"""The tables that ship in the package: one file per GPU model, of measured rows only."""

from functools import lru_cache
from pathlib import Path

from moetune.formats.tables import read_table
from moetune.spec import Entry, device_id
from moetune.table.lookup import Table

FOLDER = Path(__file__).parents[1] / "data" / "tables"


@lru_cache(maxsize=256)
def shipped_table(device_name: str) -> Table:
    path = shipped_path(FOLDER, device_name)
    return read_table(path) if path in FOLDER.glob("*.json") else Table()


def shipped_rows() -> list[Entry]:
    """Those of every device."""
    return [row for path in sorted(FOLDER.glob("*.json")) for row in read_table(path).entries]


def shipped_path(folder: Path, device_name: str) -> Path:
    return folder / f"{''.join(filter(str.isalnum, device_id(device_name)))}.json"
