import random
from dataclasses import replace

import pytest

from moetune.spec import DEFAULT_TOKENS, Config
from moetune.spec.devices import find_device
from moetune.targets import get_target
from tests.targets.engine.tables import (
    ENGINES,
    H100,
    NAME,
    SHAPE,
    chosen,
    load,
    row,
    save,
    store_results,
)

SGLANG_FOLDER = "configs/triton_3_6_0"
DOWN = NAME.replace(".json", "_down.json")
BATCHES = [*range(1, 600), *range(600, 40_000, 61), 6144, 6145, 16511, 16512, 10**6]


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Where each engine ships its tables: nowhere, until a test puts some there."""
    for engine in ENGINES:
        (tmp_path / "site" / engine).mkdir(parents=True)
        (tmp_path / "site" / engine / "__init__.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return lambda engine: tmp_path / "site" / engine / ENGINES[engine].package.tables_folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_filled(table, tuned, before):
    """A batch takes a tuned row that was measured near it, or just what it took before."""
    assert [int(key) for key in table] == sorted(map(int, table))
    assert {tokens: table[chosen(table, tokens)] for tokens in tuned} == tuned
    for tokens in BATCHES:
        key = int(chosen(table, tokens))
        if key in tuned:
            assert key / 2 <= tokens <= key * 2
        else:
            assert table[str(key)] == before(tokens), tokens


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


def test_sglangs_hidden_down_table_is_repeated_but_never_overrides_a_tuned_row(cli, out, installed):
    up, down = {"1": row(1, 16), "512": row(2)}, {"1": row(3, 32), "100": row(4, USE_TMA=True)}
    save(installed("sglang") / "triton_3_8_0" / NAME, {"1": row(9)})
    save(installed("sglang") / "triton_3_6_0" / NAME, up)
    save(installed("sglang") / "triton_3_1_0" / DOWN, down)
    store_results("sglang", {2048: row(100)})
    report = cli.json("export", "--format", "sglang", "--out", out)

    def down_before(tokens):
        return down[chosen(down, tokens)] | {"BLOCK_SIZE_M": up[chosen(up, tokens)]["BLOCK_SIZE_M"]}

    assert_filled(load(out / SGLANG_FOLDER / NAME), {2048: row(100)}, lambda t: up[chosen(up, t)])
    assert_filled(load(out / SGLANG_FOLDER / DOWN), {2048: row(100)}, down_before)
    assert "hides" in report["warnings"][0]


def test_a_config_with_its_own_down_row_becomes_two_tables(cli, out):
    down = {f"down_{name}": value for name, value in row(7).items() if name != "BLOCK_SIZE_M"}
    store_results("sglang", {64: Config(row(100)) | down})
    cli.json("export", "--format", "sglang", "--out", out, "--triton", "3.8")
    folder = out / "configs/triton_3_8_0"
    assert (load(folder / NAME)["64"], load(folder / DOWN)["64"]) == (row(100), row(7))


def test_nothing_in_the_folder_silently_shadows_a_tuned_sglang_table(cli, out, tmp_path):
    cli.json("import", save(tmp_path / "triton_3_8_0" / NAME, {"1": row(1)}))
    stale = save(out / "configs/triton_3_7_1" / NAME, {"1": row(2)})
    save(out / SGLANG_FOLDER / DOWN, {"1": row(3)})
    store_results("sglang", {64: row(100)})
    report = cli.json("export", "--format", "sglang", "--out", out)
    assert not (out / "configs/triton_3_8_0").exists()
    assert load(out / SGLANG_FOLDER / DOWN)["64"] == row(100)
    assert any(str(stale) in warning for warning in report["warnings"])


def test_a_filler_row_never_repeats_a_row_that_sglang_computes_wrongly(cli, out, installed):
    name = NAME.replace(".json", ",dtype=fp8_w8a8,block_shape=[128, 128].json")
    save(installed("sglang") / "triton_3_5_1" / name, {"1": row(1, BLOCK_SIZE_K=256)})
    store_results("sglang", {64: row(100)}, replace(SHAPE, dtype="fp8_block"))
    cli.json("export", "--format", "sglang", "--out", out)
    assert load(out / SGLANG_FOLDER / name)["1"] == row(1, BLOCK_SIZE_K=128)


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


def test_a_result_is_never_exported_for_another_kernel(cli, out):
    store_results("native", {64: {"block_m": 64}})
    store_results("sglang", {64: row(1)})
    assert "native and sglang" in cli.refused("export", "--format", "vllm", "--out", out)
    assert not out.exists()


def test_a_row_that_would_fail_in_the_engine_is_refused(cli, out):
    store_results("sglang", {64: row(1, SPLIT_K=1)})
    assert "SPLIT_K" in cli.refused("export", "--format", "sglang", "--out", out)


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


def test_a_model_selects_the_layer_that_the_formats_engine_runs(cli, out, tmp_path):
    config = {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8}
    model = save(tmp_path / "m.json", {**config, "hidden_size": 2048, "intermediate_size": 1536})
    store_results("sglang", {64: row(1)})
    store_results("sglang", {64: row(2)}, replace(SHAPE, experts=129, top_k=9))
    cli.json("export", "--format", "sglang", "--out", out, "--model", model, "--tp", 2)
    assert [path.name for path in out.rglob("*.json")] == [NAME.replace("128", "129")]
