import random
from dataclasses import replace

import pytest

from tests.targets.engine.tables import (
    ENGINES,
    H100,
    NAME,
    SHAPE,
    assert_filled,
    chosen,
    load,
    row,
    save,
    store_results,
)

pytestmark = pytest.mark.usefixtures("installed")
FILES = ENGINES["vllm"].table_files


def test_shipped_tables_lie_in_one_folder(installed):
    save(installed("vllm") / "a.json", {})
    assert FILES.shipped_table("a.json").read_text() == "{}"
    assert FILES.shipped_table("b.json") is None


@pytest.mark.parametrize(
    ("hidden", "ffn", "side"),
    [(2048, 768, 128), (2048, 192, 64), (2048, 160, 32), (2080, 192, 32), (2048, 48, 128)],
)
def test_the_name_has_the_blocks_into_which_a_ranks_scales_are_split(hidden, ffn, side):
    shape = replace(SHAPE, hidden=hidden, ffn=ffn, dtype="fp8_block")
    name = FILES.file_name(H100, shape)
    assert name.endswith(f",dtype=fp8_w8a8,block_shape=[{side},{side}].json")
    assert FILES.read_warning(name).dtypes == ("fp8_block",)


def test_small_blocks_on_a_width_that_needs_no_split_are_another_format():
    name = NAME.replace(".json", ",dtype=fp8_w8a8,block_shape=[64,64].json")
    assert FILES.read_warning(name).dtypes == ("fp8_w8a8_block64x64",)


@pytest.mark.parametrize("seed", range(6))
def test_untuned_batches_keep_a_shipped_or_imported_table(cli, out, installed, tmp_path, seed):
    rng = random.Random(seed)
    counts = {int(2 ** rng.uniform(0, 15)) for _ in range(12)}
    before = {str(t): row(index + 1) for index, t in enumerate(rng.sample(sorted(counts), 8))}
    tuned = {int(2 ** rng.uniform(0, 13)): row(100 + index) for index in range(3)}
    if seed % 2:
        save(installed("vllm") / NAME, before)
    else:
        cli.json("import", save(tmp_path / NAME, before))
    store_results("vllm", tuned)
    cli.json("export", "--format", "vllm", "--out", out, "--hidden", 2048)
    assert_filled(load(out / NAME), tuned, lambda tokens: before[chosen(before, tokens)])


@pytest.mark.parametrize(
    ("other", "flag", "value"),
    [
        ({"shape": replace(SHAPE, hidden=4096)}, "--hidden", 4096),
        ({"shape": replace(SHAPE, top_k=4)}, "--top-k", 4),
        ({"shape": replace(SHAPE, dtype="fp16")}, "--dtype", "fp16"),
        ({"shape": replace(SHAPE, activation="gelu")}, "--activation", "gelu"),
        ({"device": "NVIDIA H200 NVL"}, "--device", "NVIDIA H200 NVL"),
    ],
)
def test_shapes_that_share_a_name_are_refused_until_one_is_chosen(cli, out, other, flag, value):
    store_results("vllm", {64: row(100)}, device="NVIDIA H200")
    store_results("vllm", {64: row(101)}, **{"device": "NVIDIA H200", **other})
    name = "E=128,N=768,device_name=NVIDIA_H200.json"
    message = cli.refused("export", "--format", "vllm", "--out", out)
    assert all(text in message for text in (name, flag, str(value)))
    assert not out.exists()
    cli.json("export", "--format", "vllm", "--out", out, flag, value)
    assert load(out / name)["64"] == row(101)
