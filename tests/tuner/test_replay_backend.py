"""`moetune tune --replay`, as a user runs it."""

import csv
import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from moetune.db.store import Store
from moetune.spec import Origin
from tests.tuner.common import SWEEPS

FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
SHAPE = ("--experts", 128, "--top-k", 8, "--hidden", 2048, "--ffn", 1024)


@pytest.fixture(scope="module")
def rows():
    with gzip.open(SWEEPS[0], "rt") as file:
        every = list(csv.DictReader(file))
    return [r for r in every if r["T"] in ("16", "512") and r["GROUP_SIZE_M"] == "1"]


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def sweep(rows, tmp_path):
    return write(tmp_path / "sweep.csv", rows)


def identity(row, config=None):
    return int(row["T"]), *(int((config or row)[name]) for name in FIELDS)


def tried(run_id):
    with Store() as store:
        return [trial for trial in store.trials(run_id) if not trial.final]


@pytest.mark.parametrize("cap", [1, 2, 20])
def test_reports_the_best_of_exactly_the_configs_it_measured(cli, rows, sweep, cap):
    report = cli.json("tune", "--replay", sweep, "--trials", cap)
    recorded = {identity(row): float(row["latency_us"] or "inf") for row in rows}
    assert (report["origin"], [r["tokens"] for r in report["results"]]) == ("replayed", [16, 512])
    for result in report["results"]:
        at = {"T": result["tokens"]}
        keys = [identity(at, t.config) for t in tried(report["run_id"]) if t.tokens == at["T"]]
        assert result["trials"] == len(keys) == len(set(keys)) == cap
        assert tuple(result["config"]) == FIELDS
        assert result["latency_us"] == recorded[identity(at, result["config"])]
        assert result["latency_us"] == min(recorded[key] for key in keys)


def test_unmeasured_rows_have_no_influence(cli, rows, sweep, tmp_path):
    first = cli.json("tune", "--replay", sweep, "--trials", 12)
    seen = {identity({"T": t.tokens}, t.config) for t in tried(first["run_id"])}
    changed = [
        row if identity(row) in seen else row | {"status": "ok", "latency_us": "500.0"}
        for row in rows
    ]
    path = write(tmp_path / "changed.csv", changed)
    second = cli.json("tune", "--replay", path, "--trials", 12, "--db", tmp_path / "other.db")
    assert second["results"] == first["results"]


def test_running_again_changes_nothing_and_a_short_run_loses_nothing(cli, sweep):
    first = cli.json("tune", "--replay", sweep, "--trials", 20)["results"]
    for cap in (20, 1, 3):
        again = cli.json("tune", "--replay", sweep, "--trials", cap)["results"]
        assert [(r["config"], r["verdict"], r["trials"]) for r in again] == [
            (r["config"], "tie", cap) for r in first
        ]


def test_a_time_below_the_floor_cannot_win(cli, rows, tmp_path):
    few = [row for row in rows if row["T"] == "512" and row["status"] == "ok"][:6]
    path = write(tmp_path / "few.csv", [few[0] | {"latency_us": "6.0"}, *few[1:]])
    (result,) = cli.json("tune", "--replay", path)["results"]
    assert result["statuses"] == {"ok": 5, "below_floor": 1}
    assert result["latency_us"] == min(float(row["latency_us"]) for row in few[1:])


def test_a_sweep_in_which_nothing_ran_is_a_failed_run(cli, rows, tmp_path):
    broken = [row | {"status": "compile_error", "latency_us": ""} for row in rows[:4]]
    done = cli("tune", "--replay", write(tmp_path / "broken.csv", broken))
    assert (done.code, "compile_error" in done.err) == (1, True)


def test_a_run_whose_every_trial_failed_says_why_again(cli, rows, tmp_path):
    broken = [row | {"status": "timeout", "latency_us": ""} for row in rows[:4]]
    path = write(tmp_path / "broken.csv", broken)
    for flags, resumable in [((), True), (("--trials", 2), False)]:
        for _ in range(2):
            assert "timeout" in cli("tune", "--replay", path, *flags).err.splitlines()[-1]
        with Store() as store:
            assert (store.runs()[-1].finished_at is None) == resumable


@pytest.mark.parametrize("latency_us", ["1e308", "1e-320"])
def test_a_time_that_is_none_is_refused(cli, rows, tmp_path, latency_us):
    path = write(tmp_path / "odd.csv", [row | {"latency_us": latency_us} for row in rows[:4]])
    assert "not a time" in cli.refused("tune", "--replay", path)


def test_a_gpu_outside_the_catalogue_gets_winners_that_lookups_use(cli, rows, tmp_path):
    path = write(tmp_path / "new.csv", [row | {"device": "Acme X1"} for row in rows])
    for result in cli.json("tune", "--replay", path, "--trials", 20)["results"]:
        tokens = result["tokens"]
        found = cli.json("lookup", *SHAPE, "--tokens", tokens, "--device", "acme_x1")
        assert (found["match"], found["config"]) == ("exact", result["config"])
        times = [float(r["latency_us"] or "inf") for r in rows if r["T"] == str(tokens)]
        assert result["latency_us"] < 1.02 * min(times)
    (layer,) = cli.json("doctor", "--device", "acme_x1")["layers"]
    assert (layer["rows"], layer["unusable"]) == (2, 0)


def test_configs_that_the_target_cannot_take_are_warned_of(cli, rows, tmp_path):
    path = write(tmp_path / "odd.csv", [rows[0] | {"BLOCK_SIZE_M": "48"}])
    assert "power of two" in cli.json("tune", "--replay", path)["warnings"][0]
    assert "cannot rank" in cli.refused("tune", "--replay", path, "--sampler", "model")


def test_a_sweep_that_lacks_the_incumbent_does_not_displace_it(cli, rows, sweep, tmp_path):
    flags = ("--trials", 20, "--tokens", 512)
    (best,) = cli.json("tune", "--replay", sweep, *flags)["results"]
    narrow = write(tmp_path / "narrow.csv", [row for row in rows if row["BLOCK_SIZE_N"] == "32"])
    (worse,) = cli.json("tune", "--replay", narrow, *flags)["results"]
    assert (worse["latency_us"] > best["latency_us"], worse["stored"]) == (True, False)
    assert cli.json("lookup", *SHAPE, "--tokens", 512)["config"] == best["config"]


def test_a_budget_that_start_up_uses_up_is_warned_of(cli, sweep):
    report = cli.json("tune", "--replay", sweep, "--budget", "1ms")
    assert [result["trials"] for result in report["results"]] == [1, 1]
    assert "raise --budget" in report["warnings"][0]


def test_the_budget_does_not_count_the_callers_past(cli, sweep, monkeypatch):
    monkeypatch.setattr("time.process_time", lambda: 3600.0)
    results = cli.json("tune", "--replay", sweep, "--budget", "10m", "--trials", 5)["results"]
    assert [result["trials"] for result in results] == [5, 5]


@pytest.mark.parametrize("flags", [("--tokens", "-4"), ("--gpus", "-1"), ("--target", "other")])
def test_revalidate_refuses_bad_flags_even_with_nothing_to_do(cli, flags):
    assert "must be" in cli.refused("revalidate", *flags)


def test_a_measured_row_is_never_displaced(cli, sweep):
    cli.json("tune", "--replay", sweep, "--trials", 1, "--tokens", 16)
    with Store() as store:
        measured = replace(store.table().entries[0], origin=Origin.MEASURED, latency_us=9999.0)
        store.save_best(measured)
        report = cli.json("tune", "--replay", sweep, "--trials", 20, "--tokens", 16)
        assert store.best(measured.key) == measured
    assert report["results"][0]["stored"] is False
    assert "measured" in report["warnings"][0]


def test_the_engine_scripts_flags_work_and_write_the_table(cli, sweep, tmp_path):
    flags = ("--batch-size", 16, 512, "--tune", "--trust-remote-code", "--seed", 3, "--trials", 4)
    report = cli.json("tune", "--replay", sweep, *SHAPE, *flags, "--save-dir", tmp_path / "out")
    (path,) = (tmp_path / "out").glob("*.json")
    table = json.loads(path.read_text())
    assert path.name == "E=128,N=1024,device_name=NVIDIA_H100_80GB_HBM3.json"
    for result in report["results"]:
        assert result["config"].items() <= table[str(result["tokens"])].items()


def test_the_table_says_that_it_was_replayed(cli, sweep):
    done = cli("tune", "--replay", sweep, "--trials", 2)
    assert all(word in done.out for word in ("replayed", "default us", "tuned us", "floor us"))


def test_revalidate_follows_a_newer_sweep(cli, rows, sweep, tmp_path):
    old = cli.json("tune", "--replay", sweep, "--trials", 20)["results"]
    assert cli.json("revalidate", "--replay", sweep)["revalidated"] == 0
    assert {row["tokens"] for row in cli.json("revalidate")["skipped"]} == {16, 512}
    winners = {identity({"T": r["tokens"]}, r["config"]) for r in old}
    slow = {"latency_us": "5000.0"}
    newer = [row | {"triton": "3.8.0"} | (slow if identity(row) in winners else {}) for row in rows]
    document = cli.json("revalidate", "--replay", write(tmp_path / "new.csv", newer))
    assert [r["verdict"] for r in document["runs"][0]["results"]] == ["faster"] * 2
    with Store() as store:
        assert {entry.toolchain.triton for entry in store.table().entries} == {"3.6.0", "3.8.0"}
    assert cli.json("revalidate", "--replay", tmp_path / "new.csv")["revalidated"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--trials", 0), "trials"),
        (("--budget", "soon"), "budget"),
        (("--budget", "0s"), "budget"),
        (("--seed", -1), "seed"),
        (("--sampler", "best"), "model, tpe"),
        (("--target", "no_such_module:TARGET"), "cannot be loaded"),
        (("--tokens", "16,x"), "token counts"),
        (("--tokens", "-4"), "token count"),
        (("--tokens", 17), "no T=17"),
        (("--gpus", "0,0"), "GPUs"),
        (("--target", "native"), "target vllm"),
        (("--target", "other"), "target"),
        (("--routing", "zipf"), "routing uniform"),
        (("--shape", "64,8,2048,1024"), "experts 128"),
        (("--shape", "64,8"), "E,TOP_K"),
        (("--accelerator", "H100"), "--ray"),
        (("--push", "not a url"), "service URL"),
    ],
)
def test_bad_input_stores_nothing(cli, sweep, tmp_path, flags, cause):
    assert cause in cli.refused("tune", "--replay", sweep, "--db", tmp_path / "new.db", *flags)
    assert not (tmp_path / "new.db").exists()


def test_no_gpu_is_one_message_and_neither_it_nor_replay_imports_torch(
    sweep, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = f"""
import sys
from moetune.cli import main
for flags in ({list(map(str, SHAPE))}, ["--replay", {str(sweep)!r}, "--trials", "2"]):
    try:
        main(["tune", *flags, "--db", {str(tmp_path)!r} + "/" + flags[0][2:] + ".db"])
    except SystemExit as ended:
        print("exit", ended.code or 0, "torch" in sys.modules or "triton" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    exits = [line for line in done.stdout.splitlines() if line.startswith("exit")]
    assert exits == ["exit 2 False", "exit 0 False"]
    assert "needs a GPU" in done.stderr
    assert not (tmp_path / "experts.db").exists()


def test_a_retune_passes_over_a_withdrawn_config(cli, sweep):
    command = ("tune", "--replay", sweep, "--trials", 20, "--tokens", 16)
    [first] = cli.json(*command)["results"]
    cli.json("withdraw", "--all")
    [second] = cli.json(*command)["results"]
    assert (second["stored"], second["config"] != first["config"]) == (True, True)
    assert [row["config"] for row in cli.json("list")["entries"]] == [second["config"]]
