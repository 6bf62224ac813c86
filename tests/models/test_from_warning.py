import pytest

from tests.models.test_plan import BASE, BLOCK_NAME, GPTQ, SGLANG_LINE, SHARED, VLLM_LINE, files
from tests.targets.engine.tables import row, save

LACKING = ["--hidden", 1024, "--top-k", 4]
START = "E=32,N=256,device_name=NVIDIA_H200"
VLLM = "Using default MoE config. Config file not found at /lib/vllm/model_executor/configs/"
SGLANG = "Using default MoE config. Config file not found at /lib/sglang/srt/layers/moe/configs/"


@pytest.mark.parametrize(
    ("engine", "ending", "ffn", "meaning"),
    [
        ("vllm", ",dtype=float8", 256, "per-tensor"),
        ("vllm", ",dtype=int4_w4a16,block_shape=[0,128]", 256, "int4"),
        ("vllm", ",dtype=mxfp8", 256, "mxfp8"),
        ("sglang", ",dtype=int8_w8a8", 256, "without a scale for each row"),
        ("sglang", ",dtype=int8_w8a8,block_shape=[128, 128]", 256, "int8"),
    ],
)
def test_a_format_that_cannot_be_tuned_is_named_and_found(
    cli, tmp_path, engine, ending, ffn, meaning
):
    name = f"{START}{ending}.json"
    line = (VLLM if engine == "vllm" else SGLANG) + name
    plan = cli.json("plan", line, *LACKING)
    assert (files(plan), plan["ffn"]) == ({engine: name}, ffn)
    cli.json("import", "--engine", engine, save(tmp_path / name, {"1": row(7)}))
    found = cli.json("lookup", line, *LACKING, "--tokens", 1)
    assert (found["match"], found["config"]) == ("exact", row(7))
    assert len(cli.json("list", line)["entries"]) == 1
    message = cli.refused("tune", line, *LACKING).splitlines()[-1]
    assert meaning in message
    assert "--dtype" not in message


@pytest.mark.parametrize(
    ("engine", "ending", "dtype", "ffn"),
    [
        ("vllm", "fp8_w8a8", "fp8_tensor", 256),
        ("vllm", "fp8_w8a8", "fp8_channel", 256),
        ("vllm", "int4_w4a16", "int4_g32", 256),
        ("sglang", "fp8_w8a8,per_channel_quant=True", "fp8_channel", 256),
        ("sglang", "int4_w4a16", "int4_g128", 512),
        ("sglang", "int8_w8a8,per_channel_quant=True", "int8_channel", 256),
        ("vllm", "int8_w8a16", "int8_g64", 256),
    ],
)
def test_a_formats_own_name_finds_the_engines_table(cli, tmp_path, engine, ending, dtype, ffn):
    table = save(tmp_path / f"{START},dtype={ending}.json", {"1": row(7)})
    cli.json("import", "--engine", engine, table)
    flags = [
        "--target",
        engine,
        "--device",
        "NVIDIA H200",
        "--experts",
        32,
        "--tokens",
        1,
        *LACKING,
    ]
    assert cli.json("lookup", *flags, "--dtype", dtype, "--ffn", ffn)["config"] == row(7)
    assert cli.json("lookup", *flags, "--dtype", dtype, "--ffn", 768 - ffn)["match"] == "default"
    listed = ["list", "--target", engine, "--experts", 32, "--dtype", dtype, "--ffn"]
    assert [len(cli.json(*listed, width)["entries"]) for width in (ffn, 768 - ffn)] == [1, 0]


@pytest.mark.parametrize(("line", "ffn"), [(VLLM, 256), (SGLANG, 512)], ids=["vllm", "sglang"])
def test_an_int4_warning_leaves_the_groups_to_the_model_or_a_flag(cli, model, tmp_path, line, ffn):
    name = f"{START},dtype=int4_w4a16.json"
    line += name
    engine = cli.json("plan", line, *LACKING)["target"]
    cli.json("import", "--engine", engine, save(tmp_path / name, {"1": row(7)}))
    assert "int4_g32, int4_g64, int4_g128" in cli.refused("tune", line, *LACKING)
    layer = BASE | {"num_experts": 32, "moe_intermediate_size": ffn}
    gptq = model(layer | {"quantization_config": GPTQ})
    for flags, dtype in [
        (LACKING, "int4_w4a16"),
        ([*LACKING, "--dtype", "int4_g64"], "int4_g64"),
        (gptq, "int4_g128"),
        ([*gptq, "--dtype", "int4_w4a16"], "int4_g128"),
    ]:
        plan = cli.json("plan", line, *flags)
        assert (files(plan), plan["ffn"], plan["dtype"]) == ({engine: name}, ffn, dtype)
        assert cli.json("lookup", line, *flags, "--tokens", 1)["config"] == row(7)
    assert "leads away" in cli.refused("plan", line, *LACKING, "--dtype", "int8_g64")
    # No other format's table serves this model, so none is advised.
    shuffled = model(layer | {"quantization_config": GPTQ | {"desc_act": True}})
    for flags in ([line], ["--target", engine]):
        message = cli.refused("tune", *flags, *shuffled)
        assert ("grouped act-order" in message, "--dtype" in message) == (True, False)


def test_vllms_one_file_for_fp8_without_blocks_serves_both_kinds_of_scales(cli):
    line = f"{VLLM}{START},dtype=fp8_w8a8.json"
    plan = cli.json("plan", line, *LACKING)
    assert (plan["dtype"], "fp8_channel reads the same" in plan["notes"][0]) == ("fp8_tensor", True)
    assert cli.json("plan", line, *LACKING, "--per-channel-quant")["dtype"] == "fp8_channel"


def test_an_old_release_is_told_by_its_path_and_keeps_its_spelling(cli):
    name = f"{START}_NVL,dtype=fp8_w8a8,block_shape=[128, 128].json"
    plan = cli.json("plan", f"{VLLM}{name}", *LACKING)
    assert (files(plan), plan["dtype"]) == ({"vllm": name}, "fp8_block")
    assert f"{START},dtype=fp8_w8a8,block_shape=[128,128].json" in plan["notes"][0]


def test_the_target_settles_a_name_that_both_engines_use(cli):
    assert cli.json("plan", f"{START}.json", *LACKING, "--target", "sglang")["target"] == "sglang"


def test_fp8_w8a8_has_the_scales_of_the_warning_or_else_one_for_each_tensor(cli):
    word = ["--dtype", "fp8_w8a8", *LACKING]
    per_tensor = f"{START},dtype=fp8_w8a8.json"
    assert files(cli.json("plan", VLLM + per_tensor, *word)) == {"vllm": per_tensor}
    assert cli.json("plan", VLLM_LINE, *word)["dtype"] == "fp8_block"
    flags = [*word, "--experts", 32, "--ffn", 256, "--target", "vllm"]
    assert files(cli.json("plan", *flags, "--device", "NVIDIA H200"))["vllm"] == per_tensor
    assert cli.json("plan", *flags)["dtype"] == "fp8_tensor"


@pytest.mark.parametrize(
    "command",
    [
        "plan --dtype bf16",
        "plan --per-channel-quant",
        "tune --experts 8",
        "lookup --tokens 1 --ffn 768",
        "list --target sglang",
        "export --out nowhere --format sglang",
        "doctor --device NVIDIA_H20",
    ],
)
def test_a_flag_that_leads_to_another_file_is_an_error(cli, command):
    assert BLOCK_NAME in cli.refused(*command.split(), VLLM_LINE, *LACKING)


def test_flags_that_agree_with_the_warning_are_taken(cli):
    flags = ["--experts", 16, "--ffn", 1536, "--device", "NVIDIA H200 NVL", "--target", "vllm"]
    assert files(cli.json("plan", VLLM_LINE, *LACKING, *flags)) == {"vllm": BLOCK_NAME}


def test_a_model_shows_how_the_warnings_server_splits_it(cli, model):
    flags = ["plan", VLLM_LINE, *model(BASE | {"moe_intermediate_size": 1536})]
    assert cli.json(*flags)["variant"] == cli.json(*flags, "--ep", 8)["variant"] == "ep8"
    assert "E=128 and F=192" in cli.refused(*flags, "--tp", 8)
    unfused = ["plan", SGLANG_LINE, *model(SHARED), "--disable-shared-experts-fusion"]
    assert "leads away" in cli.refused(*unfused)


def test_tune_refuses_a_width_that_would_change_the_blocks_in_the_name(cli):
    line = f"{VLLM}E=8,N=192,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[32,32].json"
    assert "block_shape=[64,64]" in cli.refused("tune", line, *LACKING)
