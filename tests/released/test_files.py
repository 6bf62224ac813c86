"""What earlier releases wrote must open for ever. Never regenerate the files in files/."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from moetune.db.misses import MissQueue
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.json_table import to_document
from moetune.formats.tables import read_table
from moetune.spec import Config, GemmShape, Key, UnorderedShape
from moetune.table import Query
from moetune.table.verdicts import brief_entry
from tests.samples import H100, SHAPE, entry, imported, run, tile, trial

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


@pytest.fixture
def database_0002(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((RELEASED / "database-0002.sql").read_text())
    with Store(tmp_path / "old.db") as store:
        yield store


def assert_is_the_table_of_every_op(table):
    """The JSON file is the reference, read with no code of moetune's."""
    written = json.loads((RELEASED / "table-1-every-op.json").read_text())
    assert len(written["entries"]) == 4
    assert to_document(table) == written


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_tables_with_every_op_and_variant(suffix):
    assert_is_the_table_of_every_op(read_table(RELEASED / f"table-1-every-op.{suffix}"))


def test_a_database_of_schema_0002(database_0002):
    store = database_0002
    assert_is_the_table_of_every_op(store.table())
    shapes = [SHAPE] * 3 + [UnorderedShape.like(SHAPE), GemmShape.of(8, 1024, 2048, layout="GKN")]
    assert [(each.shape, each.settings) for each in store.runs()] == [
        (shape, {"seed": 1}) for shape in shapes
    ]
    for each in store.runs():
        assert [trial.status for trial in store.trials(each.id)] == ["ok", "timeout"]
    key = Key.of(H100.name, SHAPE, 512)
    assert [past.run_id for past in store.history(key)] == ["undone", "first"]
    assert (store.revision(), store.table(revision=2).entries[0].run_id) == (8, "first")
    queued = MissQueue(store, lambda key: False, lambda: 1e9).pending()
    assert [(miss.key.variant, miss.requests, miss.error) for miss in queued] == [
        ("", 3, "out of memory"),
        ("unordered", 2, None),
        ("gkn", 1, None),
    ]


def test_its_rows_are_the_same_results_in_their_brief_spelling(database_0002):
    store, key = database_0002, Key.of(H100.name, SHAPE, 512)
    best, undone = brief_entry(store.best(key)), brief_entry(store.history(key)[0])
    assert best.config == NATIVE | {"up_stages": 4}
    assert store.offer([best, undone]) == ["unchanged", "kept"]  # though `undone` is faster

    retimed = replace(best, latency_us=5000.0, toolchain=replace(best.toolchain, driver="600"))
    assert store.offer([replace(retimed, created_at=2e9)]) == ["promoted"]
    [rollback] = store.rollback([key])
    assert rollback.restored.run_id == "first"


def test_its_rollback_sticks_and_each_row_holds_its_own_release(database_0002):
    store, key = database_0002, Key.of(H100.name, SHAPE, 512)
    undone, _ = store.former_winners()
    assert (undone.entry.run_id, undone.fate, undone.barred) == ("undone", "rolled back", True)
    assert store.offer([replace(undone.entry, created_at=1.7e9)], force=True) == ["kept"]
    assert store.offer(store.table().entries) == ["unchanged"] * 4
    best = store.best(key)
    canary = replace(best, config=NATIVE, toolchain=replace(best.toolchain, triton="3.8.0"))
    assert (store.offer([canary]), store.best(key, best.toolchain)) == (["added"], best)


def test_it_is_read_merged_and_backed_up_without_being_changed(cli, tmp_path):
    with closing(sqlite3.connect(old := tmp_path / "old.db")) as connection:
        connection.executescript((RELEASED / "database-0002.sql").read_text())
    data = old.read_bytes()
    with Store(f"sqlite:///file:{old}?mode=ro&uri=true") as store:
        assert_is_the_table_of_every_op(store.table())
        with pytest.raises(InputError, match="readonly"):
            store.offer([entry()])
    cli.json("merge", old, "--db", tmp_path / "merged.db")
    cli.json("backup", tmp_path / "backup.db", "--db", old)
    cli.json("restore", tmp_path / "backup.db", "--db", tmp_path / "restored.db")
    assert old.read_bytes() == data
    for name in ("merged.db", "restored.db"):
        with Store(tmp_path / name) as store:
            assert_is_the_table_of_every_op(store.table())
            assert [past.fate for past in store.former_winners()] == ["rolled back", "replaced"]
