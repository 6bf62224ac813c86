import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from moetune import __version__
from moetune.cli import gpu
from moetune.db.store import Store
from moetune.formats.tables import read_table, write_table
from moetune.table import Table
from moetune.targets import get_target
from tests.samples import FLAGS, H100, SHAPE, entry, imported, run, tile, trial

ENGINE_FILE = "E=128,N=1024,device_name=NVIDIA_H200.json"


@pytest.fixture(autouse=True)
def _no_gpu_and_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "has_gpu_driver", lambda: False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store():
    """The default database, with two rows of which one has replaced another."""
    with Store() as opened:
        rows = [entry(16), entry(), entry(512, 32, 90.0, run_id="run-1")]
        opened.offer(rows, runs=[run()], trials=[trial()])
        yield opened


def test_version(cli):
    assert cli("--version").out == f"moetune {__version__}\n"


def test_lookup(cli, store):
    found = cli.json("lookup", *FLAGS, "--tokens", 512, "--triton", "3.6.0")
    assert (found["match"], found["config"], found["stale"]) == ("exact", tile(32), False)
    assert cli.json("lookup", *FLAGS, "--tokens", 512, "--triton", "3.8.0")["stale"]
    assert "nearest" in cli("lookup", *FLAGS, "--tokens", 20).out
    store.save_best(entry(device="Next GPU", experts=8))
    assert "Next GPU" in cli.refused("lookup", *FLAGS, "--tokens", 512)
    assert cli.json("lookup", *FLAGS, "--tokens", 1, "--device", "next_gpu")["match"] == "default"


def test_lookup_defaults_to_the_local_gpu(cli, store, monkeypatch):
    store.save_best(entry(device="Next GPU"))
    monkeypatch.setattr(gpu, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(gpu, "local_device", lambda: H100)
    assert cli.json("lookup", *FLAGS, "--tokens", 512)["config"] == tile(32)


def test_reading_commands_create_no_database(cli):
    assert cli.json("list") == {"entries": []}
    asked = [*FLAGS, "--top-k", 3, "--tokens", 1, "--device", H100.name]  # not a shipped layer
    assert cli.json("lookup", *asked)["match"] == "default"
    assert json.loads(cli("export", "--out", "-").out)["entries"] == []
    for command in (["diff"], ["rollback", "--all"], ["import", "absent"], ["merge", "absent"]):
        cli.refused(*command)
    assert not Path(os.environ["MOETUNE_DB"]).parent.exists()


def test_list(cli, store):
    def listed(*flags):
        return [(row["tokens"], row["config"]) for row in cli.json("list", *flags)["entries"]]

    assert listed() == [(16, tile()), (512, tile(32))]
    assert listed("--tokens", "16,17", *FLAGS) == [(16, tile())]
    assert listed("--target", "native") == []
    assert listed("--history") == [(512, tile())]
    assert [each["id"] for each in cli.json("list", "--runs")["runs"]] == ["run-1"]
    assert "unfinished" in cli("list", "--runs").out
    store.save_best(entry(device="[bold]\x1b[2J"))
    shown = cli("list", "--configs").out
    assert "[bold]\\x1b[2J" in shown
    assert "BLOCK_SIZE_M=32" in shown


@pytest.mark.parametrize("name", ["table.json", "table.csv"])
def test_export_then_import_gives_the_same_table(cli, store, name):
    assert cli.json("export", "--out", name)["rows"] == 2
    assert cli.json("import", name, "--db", "copy.db")["rows"]["added"] == 2
    assert cli.json("import", name, "--db", "copy.db")["rows"]["unchanged"] == 2
    cli.json("export", "--out", f"again/{name}", "--db", "copy.db")
    assert Path("again", name).read_bytes() == Path(name).read_bytes()


def test_import_takes_a_slower_row_only_when_told_and_an_illegal_one_never(cli, store):
    write_table(Table([entry(512, 64), entry(16, 17, 1.0)]), "table.json")
    report = cli.json("import", "table.json")
    assert (report["rows"]["kept"], len(report["warnings"])) == (1, 1)
    cli.json("import", "table.json", "--replace")
    assert store.table().entries == (entry(16), entry(512, 64))


def test_a_folder_import_accounts_for_every_table(cli):
    Path("in/deep").mkdir(parents=True)
    Path("in/deep", ENGINE_FILE).write_text(json.dumps({"8": dict(tile(64))}))
    write_table(Table([entry()]), "in/own.csv", "csv")
    write_table(Table([entry(1)]), "in/own.json")
    Path("in/broken.json").write_text("{")
    Path("in/README").write_text("no table")
    report = cli.json("import", "in")
    assert (report["imported"], [s["file"] for s in report["skipped"]]) == (3, ["in/broken.json"])
    found = cli.json("lookup", *FLAGS, "--tokens", 8, "--device", "NVIDIA H200")
    assert (found["config"], found["origin"]) == (tile(64), "imported")
    cli.json("export", "--format", "vllm", "--out", "out", "--device", "NVIDIA H200")
    assert json.loads(Path("out", ENGINE_FILE).read_text()) == {"8": tile(64)}


def test_diff(cli, store):
    assert "BLOCK_SIZE_M 16 -> 32" in cli("diff").out
    write_table(Table([entry(1), entry()]), "old.csv", "csv")
    found = cli.json("diff", "old.csv")
    assert found == cli.json("diff", "old.csv", store.path)
    assert [[row["tokens"] for row in found[kind]] for kind in ("added", "removed")] == [[16], [1]]
    assert [(c["old"]["config"], c["new"]["config"]) for c in found["changed"]] == [
        (tile(), tile(32))
    ]
    assert cli.json("diff", store.path)["unchanged"] == 2


@pytest.mark.parametrize("flags", [["--all"], ["--run", "run-1"], [*FLAGS, "--tokens", 512]])
def test_rollback(cli, store, flags):
    assert len(cli.json("rollback", *flags)["rolled_back"]) == 1
    assert store.table().entries == (entry(16), entry())
    assert "nothing to roll back" in cli.refused("rollback", *flags)


def test_merging_twice_changes_nothing(cli, store):
    first = cli.json("merge", store.path, "--db", "all.db")
    assert (first["runs"], first["trials"], first["history"], first["rows"]["added"]) == (
        1,
        1,
        1,
        2,
    )
    data = Path("all.db").read_bytes()
    assert cli.json("merge", store.path, "all.db", "--db", "all.db")["rows"]["unchanged"] == 4
    assert Path("all.db").read_bytes() == data


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["lookup", *FLAGS, "--tokens", 1, "--top-k", 129], "above the expert count"),
        (["lookup", *FLAGS, "--tokens", -1], "tokens must be"),
        (["lookup", *FLAGS, "--tokens", 1, "--device", "abacus"], "unknown device"),
        (["lookup", "--tokens", 1], "needs --experts"),
        (["list", "--device", "abacus"], "unknown device"),
        (["list", "--tokens", "1,x"], "token counts must be"),
        (["list", "--db", "junk"], "damaged"),
        (["export", "--out", "x", "--format", "xml"], "format must be"),
        (["export", "--out", "junk/x"], "cannot write"),
        (["export", "--out", "."], "cannot write"),
        (["export", "--out", "{db}"], "is a database"),
        (["export", "--out", "junk", "--db", "typo.db"], "no database"),
        (["export", "--out", "junk", "--experts", 7], "nothing to export"),
        (["export", "--out", "x", "--format", "vllm", "--target", "native"], "not valid"),
        (["import", "junk"], "no header"),
        (["import", "{db}"], "moetune merge"),
        (["import", "."], "holds no table"),
        (["import", "x" * 300], "too long"),
        (["diff", "junk"], "no header"),
        (["rollback"], "say what"),
        (["merge", "{db}", "junk"], "damaged"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, store, command, message):
    Path("junk").write_text("junk")
    revision = store.revision()
    refusal = cli.refused(*(str(arg).format(db=store.path) for arg in command))
    assert message in refusal
    assert refusal.count("\n") == 1
    assert store.revision() == revision
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"junk": "junk"}


def test_ctrl_c_ends_quietly(cli, store, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Store, "table", interrupt)
    assert cli("list").code == 130


def test_a_closed_pipe_ends_quietly(store):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "moetune", "list"],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
        )
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_layers_filter_finds_the_imported_table_that_answers_for_it(cli):
    with Store() as store:
        store.offer([imported(), imported(dtype="fp8_block"), imported(ffn=64)])
    layer = [*FLAGS, "--top-k", 8, "--dtype", "fp16"]
    assert cli.json("lookup", *layer, "--tokens", 512)["origin"] == "imported"
    assert [(e["ffn"], e["dtype"]) for e in cli.json("list", *layer)["entries"]] == [(1024, "bf16")]
    assert cli.json("export", *layer, "--out", "table.json")["rows"] == 1
    assert cli.json("list", *layer, "--target", "native")["entries"] == []
    assert cli.json("list", "--hidden", 2048)["entries"] == []


@pytest.mark.parametrize(
    ("form", "out"), [("json", "new/"), ("csv", ""), ("vllm", ""), ("vllm", ENGINE_FILE)]
)
def test_export_takes_no_folder_for_a_file_nor_the_reverse(cli, store, tmp_path, form, out):
    cli.refused("export", "--format", form, "--out", out)
    assert not list(tmp_path.iterdir())


def test_a_tilde_after_an_equals_sign_is_the_home_folder(cli, store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli.json("export", "--out=~/table.json")
    assert list(tmp_path.rglob("*.json")) == [tmp_path / "home" / "table.json"]


def test_a_line_without_end_is_refused_at_a_stated_limit(cli):
    Path("wide.csv").write_text("a," * 10**6)
    assert "limit of 131,072 characters" in cli.refused("import", "wide.csv")


@pytest.mark.parametrize("recase", [str.upper, str.lower])
def test_a_csv_table_in_one_letter_case_reads_the_same(cli, recase):
    native = get_target("native").default_config(H100, SHAPE, 512)
    both_gemms = tile(USE_TMA=True, down_BLOCK_SIZE_N=32, down_num_warps=8)
    rows = [
        entry(target="native", config=native, routing="zipf:1.2"),
        entry(target="sglang", config=both_gemms),
        imported(target="sglang", variant="triton_3_6_0"),
    ]
    write_table(table := Table(rows, [H100]), path := Path("table.csv"), "csv")
    path.write_text(recase(path.read_text()))
    found = read_table(path)
    assert [(e.key.identity, e.config) for e in found.entries] == [
        (e.key.identity, e.config) for e in table.entries
    ]
    assert found.devices == (replace(H100, name=recase(H100.name)),)


def test_no_formula_starts_after_a_semicolon_either(cli):
    row = entry(device="""x;=1+1; @a;"=b";'c""", source={"note": "y;-2"})
    write_table(Table([row]), path := Path("table.csv"), "csv")
    cells = [cell for line in path.read_text().splitlines() for cell in line.split(";")]
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]
    assert read_table(path).entries == (row,)


def test_a_name_that_the_locale_lacks_is_listed_and_exported(store):
    store.save_best(entry(device="\u6469 S4000"))

    def output(*args):
        environment = os.environ | {"PYTHONIOENCODING": "ascii"}
        return subprocess.check_output([sys.executable, "-m", "moetune", *args], env=environment)

    assert b"\\u6469 S4000" in output("list")
    assert "\u6469 S4000".encode() in output("export", "--format", "csv", "--out", "-")


def test_an_engines_export_says_when_the_filters_leave_nothing(cli, store):
    assert "values given" in cli.refused("export", "--format", "vllm", "--out", "o", "--hidden", 9)


def test_an_imported_dtype_out_of_range_says_why_nothing_answers(cli):
    with Store() as store:
        store.offer([imported(dtype="int8_w8a16")])
    lookup = ["lookup", *FLAGS, "--dtype", "int8_w8a16", "--tokens"]
    assert cli.json(*lookup, 512)["match"] == "exact"
    assert "within 2x of T=1" in cli.refused(*lookup, 1)


def test_lookup_and_the_filters_take_an_expert_parallel_rank(cli):
    with Store() as store:
        store.offer([entry(), entry(512, 32, variant="ep8"), imported(1, 64)])
    asked = ["lookup", *FLAGS, "--device", H100.name, "--target", "vllm", "--tokens"]
    assert cli.json(*asked, 512)["config"] == tile()
    assert cli.json(*asked, 512, "--ep", 8)["config"] == tile(32)
    assert cli.json(*asked, 512, "--ep", 4)["match"] == "default"
    assert cli.json(*asked, 1, "--ep", 8)["config"] == tile(64)
    assert [row["variant"] for row in cli.json("withdraw", "--ep", 8)["withdrawn"]] == ["ep8"]


def test_diff_takes_a_config_for_the_same_without_its_default_fields(cli, tmp_path):
    native = get_target("native")
    whole = native.complete(SHAPE, native.default_config(H100, SHAPE, 512))
    files = [tmp_path / "whole.json", tmp_path / "brief.json"]
    for file, config in zip(files, (whole, native.brief(SHAPE, whole)), strict=True):
        write_table(Table([entry(target="native", config=config)]), file)
    assert files[0].read_text() != files[1].read_text()
    assert cli.json("diff", *files)["unchanged"] == 1
