"""What earlier releases wrote must open for ever. Never regenerate the files in files/."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from moetune.db.store import Store
from moetune.formats.tables import read_table
from moetune.spec import Config
from moetune.table import Query
from tests.samples import H100, entry, imported, run, tile, trial

RELEASED = Path(__file__).with_name("files")
GEMM = {"block_m": 64, "block_n": 128, "block_k": 64, "stages": 3, "warps": 4}
NATIVE = Config(
    {"sched_block": 128, "sched_threads": 256}
    | {f"{part}_{name}": value for part in ("up", "down") for name, value in GEMM.items()}
)
BEST = (
    imported(8, 64, source={"tokens": [8]}),
    entry(target="native", config=NATIVE),
    entry(512, 32, 90.0, incumbent=tile(), incumbent_us=100.0, run_id="run-1"),
)


@pytest.mark.parametrize("name", ["table-1.json", "table-1.csv"])
def test_tables_of_format_1(name):
    table = read_table(RELEASED / name)
    assert (table.entries, table.devices) == (BEST, (H100,))
    assert table.lookup(Query(H100.name, 128, 512, 2048, 1024)).config == NATIVE


def test_a_database_of_schema_0001(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((RELEASED / "database-0001.sql").read_text())
    with Store(tmp_path / "old.db") as store:
        assert store.table().entries == BEST
        assert (store.runs(), store.trials("run-1")) == ([run()], [trial()])
        # These go by the stored hashes, which therefore must not change either.
        assert store.history(entry().key) == [entry()]
        assert store.offer(BEST) == ["unchanged"] * 3
