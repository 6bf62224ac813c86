import random

from moetune.formats.runtime_rows import Rows
from moetune.runtime import table_copy
from moetune.runtime.table_copy import TableCopy, Version
from moetune.table import Table
from tests.api.services import entry, for_runtime


def row(tokens, latency_us=5000.0):
    return for_runtime(entry(tokens, latency_us))[0]


def version(snapshot, database="one"):
    return Version(f"{database}:{snapshot}", database, snapshot)


def test_changes_leave_the_whole_table_alone_until_there_are_many(tmp_path, monkeypatch):
    monkeypatch.setattr(table_copy, "MAX_CHANGES", 3)
    path, rows, rewritten = tmp_path / "copy.jsonl", [row(1)], []
    copy = TableCopy(path)
    copy.keep(Table(rows), version(1), Rows(rows))
    for number in range(2, 8):
        before = path.read_bytes()
        rows.append(row(number))
        copy.keep(Table(rows), version(number), Rows(rows[-1:], since=number - 1))
        table, held = TableCopy(path).load()
        assert (table.entries, held) == (tuple(rows), version(number))
        rewritten.append(path.read_bytes() != before)
    assert rewritten == [False, False, False, True, False, False]


def test_changes_are_never_applied_to_another_databases_table(tmp_path):
    one, other = TableCopy(tmp_path / "copy.jsonl"), TableCopy(tmp_path / "copy.jsonl")
    one.keep(Table([row(1)]), version(1), Rows([row(1)]))
    one.keep(Table([row(1), row(2)]), version(2), Rows([row(2)], since=1))
    changes = {path: path.read_bytes() for path in tmp_path.glob("*.changes.*")}
    other.keep(Table([row(3)]), version(1, "other"), Rows([row(3)]))
    [(path, text)] = changes.items()
    path.write_bytes(text)
    assert TableCopy(one.path).load()[0].entries == (row(3),)


def test_ranks_that_share_the_files_always_leave_a_true_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(table_copy, "MAX_CHANGES", 4)
    draw, path = random.Random(0), tmp_path / "copy.jsonl"
    states, touched = [{}], [None]
    ranks = [TableCopy(path) for _ in range(3)]
    for rank in ranks:
        rank.keep(Table(), version(0), Rows([]))
    held = dict.fromkeys(ranks, 0)
    for number in range(1, 100):
        tokens, state = draw.randint(1, 12), dict(states[-1])
        if state.pop(tokens, None) is None or draw.random() < 0.5:
            state[tokens] = row(tokens, 5000.0 + number)
        states.append(state)
        touched.append(tokens)

        rank = draw.choice(ranks)
        since, upto = held[rank], max(held[rank] + 1, number - draw.randint(0, 2))
        changed, now = set(touched[since + 1 : upto + 1]), states[upto]
        best, removed = [now[t] for t in changed if t in now], [row(t) for t in changed - set(now)]
        rank.keep(Table(now.values()), version(upto), Rows(best, removed, None, since))
        held[rank] = upto
        table, stored = TableCopy(path).load()
        assert set(table.entries) == set(states[stored.snapshot].values())
        assert stored.snapshot >= upto
