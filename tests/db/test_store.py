"""One contract, held against SQLite and a real PostgreSQL server."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from moetune.db.merge import merge
from moetune.db.schema import metadata
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.spec import Shape, Status, Toolchain
from moetune.table import Table
from tests.samples import H100, SHAPE, entry, imported, run, tile, trial

KEY = entry().key


@pytest.fixture
def store(location):
    with Store(location) as opened:
        yield opened


def test_the_migrations_build_the_declared_schema(store):
    with store.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_rows_of_schema_0002_are_migrated_on_each_backend(location):
    rows = [entry(), entry(512, 32, 90.0), imported(toolchain=Toolchain("3.4.0"))]
    with Store(location) as store:
        store.offer(rows)
        store.rollback([KEY])
        with store._engine.begin() as connection:
            for index in ("uq_results_best", "ix_results_barred_at", "ix_results_allowed_at"):
                connection.execute(text(f"DROP INDEX {index}"))
            for column in ("triton_release", "withdrawn", "barred_at", "allowed_at"):
                connection.execute(text(f"ALTER TABLE results DROP COLUMN {column}"))
            connection.execute(text("CREATE INDEX uq_results_best ON results (key_id)"))
            connection.execute(text("UPDATE alembic_version SET version_num = '0002'"))
            connection.execute(text("DROP TABLE eras"))
    with Store(location) as store:
        assert store.offer(rows) == ["unchanged", "kept", "unchanged"]
        assert store.offer([entry(512, 64, 80.0), imported(512, 64)]) == ["promoted"] * 2
        assert (store.barred_configs(KEY), len(store.table().entries)) == ({tile(32)}, 2)


def test_runs_and_trials_come_back_as_stored(store):
    other = run("run-2", Shape(8, 2, 64, 64), started_at=2e9)
    failed = trial(1, status=Status.CRASH, latency_us=None, detail="'); DROP TABLE runs; --")
    for each in (run(), other, run()):
        store.start_run(each)
    for each in (failed, trial(0), trial(0, latency_us=5.0), trial(0, "run-2", detail="a\0\ud800")):
        store.add_trials([each])
    assert store.runs() == [run(), other]
    assert store.runs(limit=1) == [other]
    assert store.trials("run-1") == [trial(0), failed]
    assert store.trials("run-2")[0].detail == "a ?"
    assert store.runs(SHAPE, H100.name.lower(), "vllm") == [run()]
    assert store.runs(target="native") == []
    store.finish_run("run-1")
    assert store.run("run-1").finished_at > 1e9


def test_entries_come_back_exactly(store):
    rows = [
        entry(incumbent=tile(32), incumbent_us=1 / 3, default_us=2.0, floor_us=0.1, run_id="r"),
        imported(1, config=tile(USE_TMA=True), source={"file": "é", "tokens": [2, 1]}),
        imported(2, config=tile(USE_TMA=1)),
    ]
    store.offer(rows, devices=[H100])
    assert repr(store.table().entries) == repr(Table(rows).entries)
    assert store.table().devices == (H100,)
    assert store.table("NVIDIA H200").entries == ()


def test_offers_follow_the_rule_and_are_idempotent(store):
    offered = [entry(), entry(512, 32, 99.5), entry(512, 64, 90.0, device=H100.name.upper())]
    assert store.offer(offered) == ["added", "kept", "promoted"]
    revision = store.revision()
    assert store.offer(offered) == ["kept", "kept", "unchanged"]
    assert (store.revision(), store.best(KEY), store.history(KEY)) == (
        revision, offered[2], [entry()],
    )  # fmt: skip


def test_an_offer_is_all_or_nothing(store):
    with pytest.raises(InputError, match="not stored"):
        store.offer([entry()], runs=[run()], trials=[trial(0), trial(0, "unknown")])
    assert (store.runs(), store.revision()) == ([], 0)


def test_the_latest_import_of_an_engines_table_holds(store):
    days = [imported(512, m, created_at=day) for day, m in enumerate([16, 16, 32, 16], 1)]
    assert store.offer(days) == ["added", "unchanged", "promoted", "promoted"]


def test_rollback_walks_back_and_a_retry_does_not_undo_it(store):
    winners = [entry(512, 16), entry(512, 32, 90.0), entry(512, 64, 80.0), entry(512, 64, 70.0)]
    for winner in winners:
        store.save_best(winner)
    assert store.rollback([KEY, KEY]) == [(winners[3], winners[1])]
    assert store.offer(winners[2:]) == ["kept", "kept"]
    assert store.rollback([KEY]) == [(winners[1], winners[0])]
    assert store.rollback([KEY, entry(1).key]) == []
    assert store.best(KEY) == winners[0]
    assert set(store.history(KEY)) == set(winners[1:])


def test_every_revision_can_be_read_and_followed(store):
    steps = [
        lambda: store.offer([entry(1), entry(2)]),
        lambda: store.start_run(run()),
        lambda: store.save_best(entry(2, 32, 500.0)),
        lambda: store.start_run(run("run-2", device=replace(H100, sm_count=100))),
        lambda: store.rollback([entry(2).key]),
    ]
    followed, revision, seen = Table(), 0, {}
    for step in steps:
        step()
        revision, entries, devices = store.changes_since(revision)
        assert len(entries) + len(devices) in (1, 2)
        followed = seen[revision] = followed.updated(entries, devices)
    assert len(seen) == len(steps)
    assert followed.entries == store.table().entries == (entry(1), entry(2))
    for revision, table in seen.items():
        then = store.table(revision=revision)
        assert (then.entries, then.devices) == (table.entries, table.devices)


def test_merge_carries_everything_once(store, tmp_path):
    store.offer([entry(1, 16, 50.0), entry(2, 16, 200.0)], runs=[run()], trials=[trial(0)])
    theirs = [entry(1, 32), entry(2, 32), entry(512, 16), entry(512, 32, 90.0)]
    with Store(tmp_path / "other.db") as other:
        trials = [trial(0), trial(1), trial(0, "run-2")]
        other.offer(theirs, runs=[replace(run(), finished_at=2e9), run("run-2")], trials=trials)
        first = merge(store, [other])
        revision = store.revision()
        second = merge(store, [other, other])
    assert (first.runs, first.trials, first.history) == (1, 2, 2)
    assert (second.runs, second.trials, second.history, store.revision()) == (0, 0, 0, revision)
    assert store.table().entries == (entry(1, 16, 50.0), entry(2, 32), entry(512, 32, 90.0))
    assert store.run("run-1").finished_at == 2e9
    assert store.history(entry(1).key) == [entry(1, 32)]
    assert store.rollback([KEY])[0].restored == entry(512, 16)


WRITER = """
import sys
from moetune.db.store import Store
from tests.samples import entry, run, trial
import alembic.command
location, name = sys.argv[1:]
print(flush=True)
sys.stdin.read()
with Store(location) as store:
    store.start_run(run(name))
    for number in range(15):
        store.add_trials([trial(number, name)])
        store.offer([entry(us=1000.0 - 10 * number - 2 * int(name))])
"""


def test_processes_that_open_a_new_database_at_once_lose_nothing(location, pytestconfig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, location, n], **pipes) for n in "012"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    with Store(location) as store:
        assert sum(len(store.trials(each.id)) for each in store.runs()) == 45
        times = [e.latency_us for e in (store.best(KEY), *store.history(KEY))]
        assert times == sorted(times)
        assert times[0] == 1000.0 - 140 - 4


def test_threads_may_share_a_store(store):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: (store.save_best(entry(us=1.0 + n)), store.table()), range(40)))
    assert (store.revision(), len(store.history(KEY))) == (40, 39)


def test_reading_creates_nothing(location, tmp_path):
    for _ in range(2):
        with Store(location, create=False) as store:
            assert (store.exists, store.table().entries, store.runs()) == (False, (), [])
            with pytest.raises(InputError, match="no database"):
                store.save_best(entry())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "newer .* upgrade moetune"),
        ("DELETE FROM alembic_version", "damaged"),
        ("DROP TABLE results", "not a moetune database"),
        ("UPDATE results SET config = '[1'", "damaged"),
        ("ALTER TABLE results DROP COLUMN source", "damaged"),
    ],
)
def test_a_newer_or_broken_schema_is_refused(store, location, change, message):
    store.save_best(entry())
    with store.write() as connection:
        connection.execute(text(change))
    with pytest.raises(InputError, match=message), Store(location) as again:
        again.table()
