from dataclasses import replace

import pytest

from moetune.spec import Config
from tests.targets.engine.tables import (
    DOWN,
    ENGINES,
    NAME,
    SGLANG_FOLDER,
    SHAPE,
    assert_filled,
    chosen,
    load,
    row,
    save,
    store_results,
)

pytestmark = pytest.mark.usefixtures("installed")
FILES = ENGINES["sglang"].table_files


def test_shipped_tables_are_found_in_the_loaders_order(installed):
    for folder in ("triton_3_2_0", "triton_3_9_0", "triton_3_10_0", "causal_conv1d"):
        save(installed("sglang") / folder / "a.json", {})
    assert FILES.shipped_table("a.json", "3.2.0").parent.name == "triton_3_2_0"
    assert FILES.shipped_table("a.json", "3.6.0").parent.name == "triton_3_10_0"
    assert FILES.shipped_table("b.json") is None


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


def test_a_row_that_would_fail_in_the_engine_is_refused(cli, out):
    store_results("sglang", {64: row(1, SPLIT_K=1)})
    assert "SPLIT_K" in cli.refused("export", "--format", "sglang", "--out", out)


def test_a_model_selects_the_layer_that_the_formats_engine_runs(cli, out, tmp_path):
    config = {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8}
    model = save(tmp_path / "m.json", {**config, "hidden_size": 2048, "intermediate_size": 1536})
    store_results("sglang", {64: row(1)})
    store_results("sglang", {64: row(2)}, replace(SHAPE, experts=129, top_k=9))
    cli.json("export", "--format", "sglang", "--out", out, "--model", model, "--tp", 2)
    assert [path.name for path in out.rglob("*.json")] == [NAME.replace("128", "129")]
