from dataclasses import replace
from pathlib import Path

import pytest

from moetune.spec import DEFAULT_TOKENS
from moetune.spec.devices import find_device
from moetune.targets import get_target
from tests.targets.engine.tables import (
    ENGINES,
    H100,
    NAME,
    SGLANG_FOLDER,
    SHAPE,
    assert_filled,
    load,
    row,
    store_results,
)

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("counts", [[2048], [1, 33, 100], [20_000], DEFAULT_TOKENS])
def test_untuned_batches_keep_the_default_rule(cli, out, engine, counts):
    tuned = {tokens: row(100 + index) for index, tokens in enumerate(counts)}
    store_results(engine, tuned)
    report = cli.json("export", "--format", engine, "--out", out)
    path = out / (SGLANG_FOLDER if engine == "sglang" else "") / NAME
    assert [file for file in out.rglob("*") if file.is_file()] == [path]
    assert report["files"] == [str(path)]
    default = get_target(engine).default_config
    assert_filled(load(path), tuned, lambda tokens: default(find_device(H100), SHAPE, tokens))


@pytest.mark.parametrize(
    ("engine", "variable", "flag"),
    [
        ("vllm", "VLLM_TUNED_CONFIG_FOLDER", "--moe-backend triton"),
        ("sglang", "SGLANG_MOE_CONFIG_DIR", "--moe-runner-backend triton"),
    ],
)
def test_export_says_how_to_make_the_engine_read_it(cli, tmp_path, engine, variable, flag):
    store_results(engine, {64: row(100)})
    command = ["export", "--format", engine, "--out", tmp_path / "my tables"]
    text = cli(*command).out
    assert f"export {variable}='{tmp_path}/my tables'" in text
    assert flag in text
    report = cli.json(*command)
    assert (report["environment"], report["backend_flag"]) == ({variable: str(command[-1])}, flag)


def test_a_result_is_never_exported_for_another_kernel(cli, out):
    store_results("native", {64: {"block_m": 64}})
    store_results("sglang", {64: row(1)})
    assert "native and sglang" in cli.refused("export", "--format", "vllm", "--out", out)
    assert not out.exists()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("device", ["../../../up", "/etc/x", "a\\b", "x,dtype=y", "é" * 150])
def test_a_device_name_never_becomes_a_path(cli, tmp_path, engine, device):
    store_results(engine, {64: row(1)}, device=device)
    done = cli("export", "--format", engine, "--out", tmp_path / "a/b/c/out")
    written = [path.parent for path in tmp_path.rglob("*.json")]
    if engine == "vllm" and "/" in device:  # vLLM itself spells a slash as an underscore
        assert written == [tmp_path / "a/b/c/out"]
    else:
        assert (done.code, written) == (2, [])


FP8 = replace(SHAPE, dtype="fp8_block")


@pytest.mark.parametrize(
    ("engine", "device", "shape", "is_default"),
    [
        ("vllm", H100, SHAPE, False),
        ("vllm", H100, FP8, True),
        ("vllm", H100, FP8.in_variant(8), False),
        ("vllm", "NVIDIA B200", FP8, False),
        ("vllm", "NVIDIA A100-SXM4-80GB", SHAPE, True),
        ("vllm", "AMD Instinct MI355X", SHAPE, True),
        ("vllm", "NVIDIA Next", SHAPE, False),
        ("sglang", H100, SHAPE.in_variant(8), True),
        ("sglang", H100, replace(SHAPE, activation="relu2_no_mul"), False),
        ("sglang", "NVIDIA B200", SHAPE, False),
    ],
)
def test_the_triton_backend_is_advised_only_where_it_is_the_default(
    cli, out, engine, device, shape, is_default
):
    store_results(engine, {64: row(1)}, shape, device)
    text = cli("export", "--format", engine, "--out", out).out
    assert (f"\n  {ENGINES[engine].table_files.backend_flag}\n" in text) == is_default
    assert ("may be slower" in text) == ("MOETUNE_PLUGIN=kernels" in text) == (not is_default)


@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_of_two_ep_sizes_share_a_name_and_so_collide(cli, out, engine):
    store_results(engine, {64: row(8)}, SHAPE.in_variant(8))
    command = ["export", "--format", engine, "--out", out]
    (path,) = map(Path, cli.json(*command)["files"])
    assert (path.name, load(path)["64"]) == (NAME, row(8))
    store_results(engine, {64: row(1)})
    assert "--ep 1, or --ep 8" in cli.refused(*command)
    for ep_size in (1, 8):
        cli.json(*command, "--ep", ep_size)
        assert load(path)["64"] == row(ep_size)


@pytest.mark.parametrize("device", ["AMD Instinct MI355X", "Radeon 8060S Graphics"])
def test_a_card_known_only_by_name_gets_its_makers_filler_rows(cli, out, device):
    store_results("vllm", {64: row(1)}, device=device)
    (path,) = map(Path, cli.json("export", "--format", "vllm", "--out", out)["files"])
    assert {config["num_stages"] for config in load(path).values()} == {2}
