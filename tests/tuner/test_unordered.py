"""Tuning the layer whose results need not repeat: the real commands, in Triton's interpreter."""

import shlex
from dataclasses import replace

import pytest

from moetune.api.work import MissReport
from moetune.db.store import Store
from moetune.formats.records import run_from_record, run_to_record
from moetune.kernels.checks import INTERPRETER
from moetune.ops import find_shape
from moetune.spec import Key, Shape, Toolchain, UnorderedShape
from moetune.tuner import revalidate
from tests.tuner.common import SWEEPS

ORDERED = Shape(4, 3, 32, 32, "fp16")
UNORDERED = UnorderedShape.like(ORDERED)


def test_it_has_rows_and_runs_of_its_own(cli, on_host):
    def lookup(shape):
        flags = *shlex.split(shape.as_flags()), "--tokens", 4, "--device", INTERPRETER.name
        return cli.json("lookup", *flags)["match"]

    cli.json("tune", *shlex.split(UNORDERED.as_flags()), "--tokens", 4, "--trials", 1)
    assert (lookup(UNORDERED), lookup(ORDERED)) == ("exact", "default")
    with Store() as store:
        [row], [run] = store.table().entries, store.runs(UNORDERED)
        assert (find_shape(row.key), run.key(4), store.runs(ORDERED)) == (UNORDERED, row.key, [])
        assert run_from_record(run_to_record(run)) == run

        store.save_best(replace(row, toolchain=Toolchain("3.0.0")))
        revalidator = revalidate.Revalidator(store, start=on_host)
        revalidator.on_gpu(store.table().entries)
        retimed = store.best(row.key)
        assert (retimed.toolchain, retimed.run_id != row.run_id) == (row.toolchain, True)
    assert "silu unordered" in " ".join(cli.refused("sweep", "--out", "unwritten.csv").split())


def test_its_miss_keeps_the_variant():
    key = Key.of("NVIDIA H200", UNORDERED, 512)
    assert MissReport(**key._asdict()).key() == key


@pytest.mark.parametrize(
    "flags",
    [
        ("--shape", "8,4,64,64", "--target", "vllm"),
        ("--shape", "8,64,64", "--op", "grouped_mm"),
        ("--replay", SWEEPS[0]),
    ],
)
def test_it_is_refused_where_there_is_no_such_layer(cli, flags):
    assert "--unordered" in cli.refused("tune", "--unordered", *flags)
