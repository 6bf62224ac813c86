"""The engines' rows and tables in FP8 without blocks, int8 and int4."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from moetune.errors import IllegalConfigError, InputError
from moetune.spec import Config, Key
from moetune.spec.devices import find_device
from moetune.tuner.search.part import Part
from moetune.tuner.search.priors import shipped_prior
from moetune.tuner.search.stored_winners import nearest_winners
from tests.engine_functions import definitions, needs_sources
from tests.targets.engine.tables import (
    ENGINES,
    H100,
    NAME,
    SGLANG_FOLDER,
    SHAPE,
    load,
    row,
    save,
    store_results,
)

DEVICE = find_device(H100)
INT4 = replace(SHAPE, dtype="int4_g32")
VLLM, SGLANG = ENGINES.values()
both_engines = pytest.mark.parametrize("engine", ENGINES)


def exported(cli, out, engine, *flags):
    report = cli.json("export", "--format", engine, "--out", out, *flags)
    return {Path(path).name: load(Path(path)) for path in report["files"]}


@both_engines
def test_a_group_must_divide_both_widths(engine):
    for sizes in ({"ffn": 192}, {"hidden": 2880}):
        ENGINES[engine].check_shape(replace(SHAPE, dtype="int4_g64", **sizes))
        with pytest.raises(InputError, match="multiples of 128"):
            ENGINES[engine].check_shape(replace(SHAPE, dtype="int4_g128", **sizes))


def test_a_step_may_span_groups_but_in_vllm_may_not_overhang_a_row():
    narrow = replace(INT4, ffn=192)
    for target in ENGINES.values():
        choices = target.search_space(DEVICE, narrow, 64)["tile"]
        assert {choice["BLOCK_SIZE_K"] for choice in choices} == {32, 64}
    long = Config(row(1, BLOCK_SIZE_K=128))
    SGLANG.check_config(long, DEVICE, narrow)
    with pytest.raises(IllegalConfigError, match="past the end of the weights"):
        VLLM.check_config(long, DEVICE, narrow)


@pytest.mark.parametrize("dtype", ["fp8_tensor", "fp8_channel", "int8_channel", "int4_g32"])
def test_sglangs_down_gemm_takes_no_tma_without_blocks(dtype):
    shape, tma = replace(SHAPE, dtype=dtype), Config(row(1, USE_TMA=True))
    assert not any(one["USE_TMA"] for one in SGLANG.search_space(DEVICE, shape, 64)["tile"])
    assert "would be wrong" in SGLANG.why_illegal(tma, DEVICE, shape)
    down = {f"down_{name}": value for name, value in row(1).items() if name != "BLOCK_SIZE_M"}
    SGLANG.check_config(tma | down, DEVICE, shape)


@needs_sources
@pytest.mark.usefixtures("installed")
@both_engines
def test_an_int4_table_holds_what_the_kernel_for_groups_takes(cli, out, tmp_path, engine):
    """vLLM's needs SPLIT_K and SGLang's has none, whatever the table before ours held."""
    target = ENGINES[engine]
    name = target.table_files.file_name(H100, INT4)
    before = {"4096": row(9, USE_TMA=False, SPLIT_K=1), "1": row(8)}
    cli.json("import", "--engine", engine, save(tmp_path / name, before))
    store_results(engine, {64: row(1)}, INT4)
    table = exported(cli, out, engine, "--dtype", "int4_g32", "--ffn", 768)[name]
    assert [table[key]["GROUP_SIZE_M"] for key in ("1", "64", "4096")] == [8, 1, 9]
    assert table["64"]["BLOCK_SIZE_K"] == 64  # two groups
    kernel = definitions(f"{engine}/{target.package.kernel_file}")["fused_moe_kernel_gptq_awq"]
    names = [node.arg for node in ast.walk(kernel.args) if isinstance(node, ast.arg)]
    needed = {name for name in names if name.startswith(("BLOCK_SIZE", "GROUP_SIZE", "SPLIT"))}
    taken_out = {"num_warps", "num_stages"} | ({"USE_TMA"} if engine == "sglang" else set())
    assert all(set(one) - taken_out == needed for one in table.values())


@pytest.mark.usefixtures("installed")
def test_an_imported_row_never_gives_sglangs_down_gemm_tma(cli, out, tmp_path):
    shape = replace(SHAPE, dtype="fp8_channel")
    name = SGLANG.table_files.file_name(H100, shape)
    cli.json("import", save(tmp_path / SGLANG_FOLDER / name, {"1": row(8, USE_TMA=True)}))
    store_results("sglang", {64: row(1)}, shape)
    up, down = exported(cli, out, "sglang").values()
    assert (up["1"]["USE_TMA"], down["1"]["USE_TMA"]) == (True, False)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("first", "second"),
    [("fp8_tensor", "fp8_channel"), ("int4_g32", "int4_g128"), ("bf16", "int8_channel")],
)
def test_formats_that_share_vllms_file_are_refused_until_one_is_chosen(cli, out, first, second):
    for group, dtype in enumerate((first, second), 1):
        store_results("vllm", {64: row(group)}, replace(SHAPE, dtype=dtype))
    assert f"--dtype '{second}'" in cli.refused("export", "--format", "vllm", "--out", out)
    ((name, table),) = exported(cli, out, "vllm", "--dtype", second).items()
    assert (table["64"]["GROUP_SIZE_M"], name == NAME) == (2, first == "bf16")


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("engine", "dtype", "rival", "advice"),
    [
        ("vllm", "fp8_tensor", "FlashInfer", ""),
        ("vllm", "fp8_channel", "CUTLASS", ""),
        ("vllm", "int8_channel", None, "file name of 16-bit weights"),
        ("vllm", "int8_channel_a16", None, ""),
        ("vllm", "int8_g128", "Marlin", ""),
        ("vllm", "int4_g128", "Humming", "--quantization moe_wna16"),
        ("sglang", "fp8_tensor", None, ""),
        ("sglang", "fp8_channel", None, ""),
        ("sglang", "int8_channel", None, "--quantization w8a8_int8"),
        ("sglang", "int4_g128", "Marlin", "--quantization moe_wna16"),
    ],
)
def test_export_says_where_the_kernel_is_not_the_default(cli, out, engine, dtype, rival, advice):
    shape = replace(SHAPE, dtype=dtype)
    store_results(engine, {64: row(1)}, shape)
    report = cli.json("export", "--format", engine, "--out", out)
    assert report["triton_is_default"] == (rival is None)
    assert advice in " ".join(report["warnings"])
    unread = ENGINES[engine].table_files.why_unread(DEVICE, shape)
    if rival is None:
        assert unread is None
        return
    plugin = (
        "" if "int8" in dtype else ". MOETUNE_PLUGIN=kernels runs moetune's own kernels instead"
    )
    assert rival in unread and unread + plugin in report["warnings"]


def test_tune_says_so_too(cli):
    done = cli("tune", "--replay", "h100-e128-h2048-f1024", "--trials", 2, "--tokens", 16)
    assert (done.code, " ".join(done.err.split()).count("vLLM is likely to run")) == (0, 1)


@pytest.mark.parametrize("dtype", ["fp8_tensor", "int8_channel", "int8_channel_a16", "int4_g32"])
def test_the_cost_model_ranks_the_engines_default_among_the_choices(dtype):
    shape = replace(SHAPE, dtype=dtype)
    choices = [*VLLM.search_space(DEVICE, shape, 1)["tile"], VLLM.default_config(DEVICE, shape, 1)]
    times = Part(choices, shipped_prior("vllm"), VLLM.tile_features, DEVICE, shape, 1).time_us
    assert 0 < times[:-1].min() <= times[-1] < 10 * times.min()


def test_an_imported_table_seeds_the_search_in_its_own_formats():
    key = Key.of(H100, INT4, 64, "vllm")
    known = [(key._replace(hidden=None, top_k=None, dtype="int4_w4a16"), Config(row(7)), None)]
    assert [config for config, _ in nearest_winners(key, VLLM, known)] == [Config(row(7))]
    assert nearest_winners(key._replace(dtype="fp8_tensor"), VLLM, known) == []
