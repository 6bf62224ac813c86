"""Rows of grouped_mm in the commands that use the store, beside the layer's."""

import shlex
from dataclasses import replace

import pytest

from moetune.db.store import Store
from moetune.formats.tables import write_table
from moetune.spec import GemmShape
from moetune.table import Table
from moetune.targets.native.config import fields_in_use
from moetune.targets.native.defaults import default_gemm
from moetune.targets.native.grouped_mm_rules import flat_gemm
from tests.samples import FLAGS, H100, entry, gemm, gemm_config, imported, run, trial

OP = ("--op", "grouped_mm")
GKN = gemm(stages=4, layout="GKN")


def keep(*entries, db=None):
    with Store(db) as store:
        store.offer(entries, devices=[H100], force=True)


def test_lookup_settles_the_layout_and_falls_back_to_the_rule(cli):
    def ask(rows, *flags):
        found = cli.json("lookup", *FLAGS, *OP, "--tokens", rows, "--device", H100.name, *flags)
        assert (found["op"], found["top_k"]) == ("grouped_mm", 1)
        return found["match"], found["variant"], found["config"]

    keep(entry(), imported(), GKN)
    assert ask(512) == ("exact", "gkn", gemm_config(4))
    assert ask(9000) == (
        "default",
        "gkn",
        fields_in_use(flat_gemm(default_gemm(H100, 128, 9000, 1024, 2048))),
    )
    assert ask(512, "--layout", "GNK")[:2] == ("default", "gnk")
    keep(gemm(), gemm(600, config=gemm_config(block_m=17)))
    assert ask(600) == ("nearest", "gnk", gemm_config(2))
    assert ask(512, "--layout", "gkn") == ("exact", "gkn", gemm_config(4))
    for flags, words in [
        (("--target", "vllm"), "has no kernel for grouped_mm"),
        (("--top-k", 8), "top-k"),
    ]:
        assert words in cli.refused("lookup", *FLAGS, *OP, "--tokens", 1, *flags)


@pytest.mark.parametrize("name", ["t.json", "t.csv"])
def test_export_and_import(cli, tmp_path, name):
    keep(entry(), gemm(), GKN)
    cli.json("export", *OP, "--out", tmp_path / name)
    cli.json("import", tmp_path / name, "--db", tmp_path / "new.db")
    with Store(tmp_path / "new.db") as store:
        assert set(store.table().entries) == {gemm(), GKN}


def test_import_leaves_out_what_cannot_run(cli, tmp_path):
    bad = [gemm(1, config=entry().config), gemm(variant=""), gemm(target="vllm"), gemm(top_k=8)]
    write_table(Table([GKN, *bad], [H100]), tmp_path / "t.json")
    assert "left out 4 illegal rows" in cli("import", tmp_path / "t.json").err
    assert [row["variant"] for row in cli.json("list")["entries"]] == ["gkn"]


def test_an_engine_never_gets_a_gemm(cli, tmp_path):
    def export(name):
        cli.json("export", "--format", "vllm", "--out", tmp_path / name)
        return {file.name: file.read_text() for file in (tmp_path / name).iterdir()}

    keep(entry())
    before = export("before")
    keep(gemm(), gemm(target="vllm"))
    assert export("after") == before
    assert "has no kernel for grouped_mm" in cli.refused(
        "export", *OP, "--format", "vllm", "-o", tmp_path
    )


def test_list_diff_and_rollback(cli):
    keep(entry(), imported(), gemm(), GKN)
    keep(entry(block_m=32), gemm(stages=3), replace(GKN, config=gemm_config(5)))
    assert len(cli.json("list", *FLAGS, *OP)["entries"]) == 2
    assert len(cli.json("list", *FLAGS, "--op", "experts")["entries"]) == 2
    assert "grouped_mm gkn" in cli("list").out
    assert len(cli.json("diff", *OP)["changed"]) == 2
    [change] = cli.json("rollback", *OP, "--layout", "GKN")["rolled_back"]
    assert (change["old"]["config"], change["new"]["config"]) == (gemm_config(5), GKN.config)
    assert "needs --op" in cli.refused("list", "--layout", "GKN")


def test_merge_keeps_a_gemms_runs(cli, tmp_path, location):
    tuned = replace(run(shape=GemmShape.of(128, 1024, 2048, layout="GKN")), target="native")
    with Store(tmp_path / "other.db") as store:
        store.offer([GKN], runs=[tuned], trials=[trial()])
    cli.json("merge", tmp_path / "other.db", "--db", location)
    with Store(location) as store:
        assert (store.table().entries, store.runs()) == ((GKN,), [tuned])
        assert store.trials(tuned.id) == [trial()]
    [listed] = cli.json("list", "--runs", *OP, "--db", location)["runs"]
    assert (listed["shape"]["variant"], listed["settings"]) == ("gkn", {"seed": 1})


def test_doctor_gives_a_command_that_names_the_stale_gemm(cli):
    keep(gemm(), GKN)
    found = cli.json("doctor", "--device", H100.name)
    assert (found["layers"], [row["stale"] for row in found["gemms"]]) == ([], [1, 1])
    fixes = [shlex.split(p["fix"]) for p in found["problems"] if "revalidate" in p["fix"]]
    named = [cli.json("list", *fix[2:])["entries"] for fix in fixes]
    assert [[row["variant"] for row in rows] for rows in named] == [["gkn"], ["gnk"]]
