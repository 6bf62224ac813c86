"""A best config for each Triton release, and configs that are taken back for good."""

import random
import time
from dataclasses import replace

import pytest

from moetune.db.merge import merge
from moetune.db.store import Store
from moetune.spec import Toolchain
from moetune.table import Query, Table
from tests.samples import H100, TOOLS, entry, imported, tile

KEY = entry().key


@pytest.fixture
def store(location):
    with Store(location) as opened:
        yield opened


def under(triton, block_m, us=100.0, **changes):
    return entry(512, block_m, us, toolchain=Toolchain(triton), **changes)


def served(store, triton):
    answer = store.table().lookup(Query(H100.name, 128, 512, 2048, 1024), Toolchain(triton))
    assert answer.entry == store.best(KEY, Toolchain(triton))
    return answer.entry and answer.config["BLOCK_SIZE_M"], answer.stale


def fates(store):
    return [(p.entry.config["BLOCK_SIZE_M"], p.fate, p.barred) for p in store.former_winners()]


def test_a_canary_displaces_nobody(store):
    rows = [under("3.6.0", 16, 300.0), under("3.8.0", 32, 700.0), under("3.10.0", 64, 50.0)]
    assert store.offer(rows) == ["added"] * 3
    assert {v: served(store, v) for v in ("3.5.0", "3.6.0", "3.6.1", "3.7.0", "3.8.0", None)} == {
        "3.5.0": (16, True),
        "3.6.0": (16, False),
        "3.6.1": (16, True),
        "3.7.0": (16, True),
        "3.8.0": (32, False),
        None: (64, False),
    }
    assert store.table().entries == tuple(rows)  # the first release keeps the last of them
    assert store.table().for_triton("3.8").entries == (rows[1],)
    assert store.offer([under("3.6.1", 128, 400.0)]) == ["promoted"]
    assert (served(store, "3.6.1"), served(store, "3.8.0")) == ((128, False), (32, False))


def test_rolling_back_a_canary_leaves_the_other_release_alone(store):
    rows = [under("3.6.0", 16), under("3.6.0", 32, 90.0), under("3.8.0", 64)]
    for row in rows:
        store.offer([row])
    assert store.rollback([KEY]) == [(rows[2], rows[1])]
    assert (served(store, "3.6.0"), served(store, "3.8.0")) == ((32, False), (32, True))
    assert store.rollback([rows[2]]) == []
    assert store.rollback([rows[1]]) == [(rows[1], rows[0])]


def test_a_config_that_was_revalidated_is_rolled_back_under_both_releases(store):
    for row in (under("3.6.0", 16), under("3.6.0", 32, 90.0), under("3.8.0", 32)):
        store.offer([row])
    assert len(store.rollback([KEY])) == 2
    assert store.table().entries == (under("3.6.0", 16),)


@pytest.mark.parametrize("undo", ["rollback", "withdraw"])
def test_what_is_taken_back_stays_out_until_it_is_allowed(store, tmp_path, undo):
    good, bad = under("3.6.0", 16), under("3.6.0", 32, 50.0)
    store.offer([good, bad])
    getattr(store, undo)([bad])
    left, fate = ((good,), "rolled back") if undo == "rollback" else ((), "withdrawn")
    again = [bad, replace(bad, latency_us=40.0, created_at=1.5e9), under("3.8.0", 32)]
    number = store.snapshot_number()
    assert store.offer(again) == store.offer(again, force=True) == ["kept"] * 3
    with Store(tmp_path / "other.db") as other:
        other.offer(again)
        merge(store, [other])
    assert (store.table().entries, store.snapshot_number()) == (left, number)
    assert (32, fate, True) in fates(store)
    assert store.barred_configs(KEY) == {tile(32)}

    assert store.allow([bad]) == ["promoted" if left else "added"]
    assert (store.table().entries, store.barred_configs(KEY)) == ((bad,), set())
    assert store.table(revision=number).entries == left


def test_a_first_row_can_be_withdrawn_and_another_config_can_follow(store):
    store.offer([entry()])
    assert (store.withdraw([entry()]), store.withdraw([entry()])) == ([entry()], [])
    assert (store.table().entries, store.table().withdrawn) == ((), (entry(),))
    assert fates(store) == [(16, "withdrawn", True)]
    assert store.offer([entry(512, 32, 900.0)]) == ["added"]
    assert store.rollback([KEY]) == []


def test_a_merge_carries_what_was_taken_back_but_does_not_repeat_it(store, tmp_path):
    rows = [entry(1), entry(2), entry(2, 32, 50.0)]
    with Store(tmp_path / "live.db") as live:
        live.offer(rows)
        merge(store, [live])
        live.withdraw(rows[:1])
        live.rollback([rows[2].key])
        merge(store, [live])
        assert store.table().entries == live.table().entries == (entry(2),)
        assert fates(store) == fates(live) == [(16, "withdrawn", True), (32, "rolled back", True)]
        store.allow(rows[:1])
        merge(store, [live])
    assert store.table().entries == (entry(1), entry(2))


def test_following_the_changes_gives_every_snapshots_table(tmp_path):
    rng, followed, number, seen = random.Random(0), Table(), 0, {}
    with Store(tmp_path / "store.db") as store:
        for step in range(120):
            row = under(
                rng.choice(["3.6.0", "3.8.0", None]), rng.choice([16, 32, 64]), 999.0 - step
            )
            row = replace(row, key=KEY._replace(tokens=rng.choice([1, 2])))
            rng.choice([store.offer] * 3 + [store.rollback, store.withdraw, store.allow])([row])
            if rng.random() < 0.5:
                changes = store.changes_since(number)
                number, entries, devices = changes
                followed = followed.updated(entries, devices, changes.removed, changes.withdrawn)
                assert seen.setdefault(number, followed).entries == store.table().entries
        assert any(table.withdrawn for table in seen.values())
        for number, table in seen.items():
            then = store.table(revision=number)
            assert (then.entries, then.withdrawn) == (table.entries, table.withdrawn)


@pytest.mark.parametrize("wrong_date", [5.0, time.time() + 3600, 4e9], ids=["1970", "hour", "2096"])
def test_a_date_that_cannot_be_true_decides_nothing(store, wrong_date):
    def rows(block_m, date):
        tools = replace(TOOLS, kernel_revision=str(block_m))
        timed = entry(512, block_m, 100.0 + block_m, toolchain=tools, created_at=date)
        return [timed, imported(512, block_m, created_at=date)]

    for block_m, date in ((16, 1.5e9), (32, wrong_date), (64, time.time() + 1)):
        assert "kept" not in store.offer(rows(block_m, date))
        assert all(
            row.created_at < time.time() + 2 or row.latency_us for row in store.table().entries
        )


def test_a_slow_clock_does_not_hide_that_a_result_followed_the_incumbent(store):
    tools = replace(TOOLS, kernel_revision="newer")
    later = entry(512, 32, 110.0, toolchain=tools, incumbent=tile(), created_at=1.2e9)
    assert store.offer([entry(created_at=1.5e9), later]) == ["added", "promoted"]
