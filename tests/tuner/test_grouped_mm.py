"""Tuning the bare GEMM: the real commands, workers and kernels, in Triton's interpreter."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from moetune.db.store import Store
from moetune.kernels.checks import INTERPRETER
from moetune.spec import LAYOUTS, GemmShape, Shape, Toolchain
from moetune.spec.devices import find_device
from moetune.targets import get_target
from moetune.tuner import revalidate, tune
from moetune.tuner.routing import Routing
from moetune.tuner.search import Search
from moetune.tuner.workers.workload import Workloads
from tests.samples import run, trial
from tests.tuner.common import SWEEPS

OP = ("--op", "grouped_mm")
H100 = find_device("NVIDIA H100 80GB HBM3")


@pytest.mark.slow
def test_one_command_tunes_shapes_and_layouts_and_revalidate_renews_them(cli, on_host):
    shapes = "--shape", "3,32,64", "--shape", "1,64,32:4,9"
    done = cli.json("tune", *OP, *shapes, "--tokens", 20, "--dtype", "fp16", "--trials", 2)
    assert [run["failures"] for run in done["runs"]] == [[]] * 4
    assert [result["statuses"] for result in done["results"]] == [{"ok": 2}] * 6
    with Store() as store:
        rows = store.table().entries
        assert {(e.key[1:6], e.key.op, e.key.variant) for e in rows} == {
            (sizes, "grouped_mm", layout)
            for sizes in ((3, 20, 64, 32, 1), (1, 4, 32, 64, 1), (1, 9, 32, 64, 1))
            for layout in LAYOUTS
        }
        for row in rows:
            assert (row.latency_us, row.default_us, row.origin) == (100, 100, "measured")
            assert store.run(row.run_id).key(row.key.tokens) == row.key
            assert "block_m" in row.config

        old = replace(rows[-1], toolchain=Toolchain("3.0.0"))
        store.save_best(old)
        revalidator = revalidate.Revalidator(store, start=on_host)
        outcome = revalidator.on_gpu([*rows[:-1], old])
        assert (outcome.fresh, [r.entries[0].key for r in outcome.reports]) == (5, [old.key])
        assert store.best(old.key).toolchain == rows[0].toolchain
    assert "is of grouped_mm" in cli.refused("sweep", "--out", "unwritten.csv")


def test_a_gemm_that_ignores_ragged_groups_is_never_stored(cli, on_host, zygotes, monkeypatch):
    monkeypatch.setattr(tune, "start_zygote", lambda _: zygotes.lend("tests.tuner.equal_groups"))
    flags = *OP, "--shape", "4,32,32:64", "--dtype", "fp16", "--layout", "gkn", "--trials", 1
    done = cli("tune", *flags, "--routing", "zipf:2")
    assert (done.code, "wrong_output" in done.err) == (1, True)
    assert cli.json("list")["entries"] == []
    assert cli.json("tune", *flags)["results"][0]["statuses"] == {"ok": 1}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [3, 40, 42])
def test_the_measured_tensors_and_their_floor(layout, rows):
    groups, n, k = 4, 24, 16
    shape, place = GemmShape.of(groups, n, k, "fp16", layout), torch.device("cpu")
    slow_memory = replace(INTERPRETER, tflops=1e3, bandwidth_gbs=1.0)
    work = Workloads(shape, Routing(), 0, slow_memory, place)[rows]
    a, b, offs = vars(work.calls[-1]).values()
    assert b.stride() == ((n * k, 1, k) if layout == "gnk" else (n * k, n, 1))
    sizes = [end - start for start, end in pairwise([0, *offs.tolist()])]
    assert (sum(sizes), max(sizes) - min(sizes)) == (rows, int(rows % groups > 0))
    matrices = b.double().repeat_interleave(torch.tensor(sizes), 0)
    torch.testing.assert_close(work.expected, (a.double()[:, None] @ matrices)[:, 0].float())
    assert work.floor_us == pytest.approx(2 * (min(groups, rows) * n * k + rows * (n + k)) / 1e3)
    slow_cores = replace(INTERPRETER, tflops=1e-6, bandwidth_gbs=1e3)
    floor_us = Workloads(shape, Routing(), 0, slow_cores, place)[rows].floor_us
    assert floor_us == pytest.approx(2 * rows * n * k)
    assert work.is_intact()
    b[1, 2, 3] += 1
    assert not work.is_intact()


@pytest.mark.parametrize(("rows_per_group", "heights"), [(8, {16}), (1024, {128, 160, 256})])
def test_the_search_starts_with_tiles_that_suit_the_groups(rows_per_group, heights):
    shape, rules = GemmShape.of(16, 4096, 4096), get_target("native")
    problem = H100, shape, 16 * rows_per_group
    base = rules.complete(shape, rules.default_config(*problem))
    search = Search(rules, *problem, base, rules.search_space(*problem))
    proposals = search.propose(8)
    assert proposals[0]["block_m"] in heights
    for config in proposals:
        rules.check_config(config, H100, shape)


def test_a_gemm_does_not_take_over_the_runs_of_its_twins(store):
    twins = Shape(4, 1, 64, 32), GemmShape.of(4, 32, 64), GemmShape.of(4, 32, 64, layout="GKN")
    runs = [replace(run(f"run-{i}", shape), target="native") for i, shape in enumerate(twins)]
    store.offer([], runs=runs, trials=[trial(run_id=one.id) for one in runs])
    for one in runs:
        assert store.runs(one.shape, limit=1) == [one]
        assert [store.trials(found.id) for found in store.runs(one.shape)] == [
            [trial(run_id=one.id)]
        ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--op grouped_mm", "--shape G,N,K"),
        ("--op grouped_mm --experts 8 --shape 8,64,64", "--ffn N"),
        ("--op grouped_mm --shape 8,2,64,64", "must be G,N,K"),
        ("--op grouped_mm --shape 8,0,64", "N (ffn)"),
        ("--op grouped_mm --shape 8,64,64:", "whole numbers"),
        ("--op grouped_mm --shape 8,64,64:8 --shape 8,64,64:16", "once"),
        ("--op grouped_mm --shape 8,64,64 --target vllm", "has no kernel for grouped_mm"),
        ("--op grouped_mm --shape 8,64,64 --save-dir out", "no engine"),
        ("--op grouped_mm --shape 8,64,64 --dtype fp8_block", "bf16, fp16"),
        ("--op grouped_mm --shape 8,64,64 --top-k 2", "top-k"),
        ("--op grouped_mm --shape 8,64,64 --activation gelu", "no activation"),
        ("--op grouped_mm --shape 8,64,64 --layout NK", "gnk, gkn"),
        ("--op grouped_mm --shape 8,64,64 --replay SWEEP", "no replay"),
        ("--op grouped_mm --model config.json", "--shape G,N,K"),
        ("--op matmul --shape 8,64,64", "experts, grouped_mm"),
        ("--shape 8,2,64,64 --layout GNK", "needs --op grouped_mm"),
    ],
)
def test_bad_input_is_named(cli, flags, words):
    given = [SWEEPS[0] if word == "SWEEP" else word for word in flags.split()]
    assert words in " ".join(cli.refused("tune", *given).split())
