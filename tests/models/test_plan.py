import io

import pytest

H100 = "NVIDIA H100 80GB HBM3"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BASE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
SHARED = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "quantization_config": FP8,
}
BLOCK_NAME = "E=16,N=1536,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
VLLM_LINE = (
    "(Worker_TP0 pid=7) WARNING 05-03 10:00:00 [fused_moe.py:668] Using default MoE config. "
    f"Performance might be sub-optimal! Config file not found at /a/{BLOCK_NAME}, /b/{BLOCK_NAME}"
)
SGLANG_LINE = (
    "[TP0] Using default MoE kernel config. Performance might be sub-optimal! Config file not found"
    " at /x/configs/triton_3_6_0/E=257,N=256,device_name=NVIDIA_H20-3e,dtype=fp8_w8a8,"
    "block_shape=[128, 128]_down.json, you can create them with a script"
)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "version": "GEMM"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


def compressed(weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def sizes(plan):
    return plan["experts"], plan["top_k"], plan["hidden"], plan["ffn"]


def files(plan):
    return {engine: found["file"] for engine, found in plan["engines"].items()}


def test_flags_alone_give_the_shape_and_both_file_names(cli):
    flags = ["--experts", 8, "--top-k", 2, "--hidden", 512, "--ffn", 256, "--dtype", "fp8_block"]
    plan = cli.json("plan", *flags, "--device", "nvidia_h200 nvl")
    assert (*sizes(plan), plan["dtype"]) == (8, 2, 512, 256, "fp8_block")
    assert files(plan) == {
        "vllm": "E=8,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json",
        "sglang": "E=8,N=256,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,"
        "block_shape=[128, 128].json",
    }
    assert files(plan)["sglang"] in cli("plan", *flags, "--device", "NVIDIA H200 NVL").out


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (BASE, (128, 8, 2048, 768)),
        (
            {"num_local_experts": 8, "num_experts_per_tok": 2, "hidden_size": 64,
             "intermediate_size": 96, "top_k": 50},
            (8, 2, 64, 96),
        ),
        ({"vision_config": {"hidden_size": 1152}, "text_config": BASE}, (128, 8, 2048, 768)),
        (
            {"talker_config": {"text_config": {**BASE, "hidden_size": 1024}},
             "thinker_config": {"text_config": BASE}},
            (128, 8, 2048, 768),
        ),
        (
            {"d_model": 6144, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4,
                                             "ffn_hidden_size": 10752}},
            (16, 4, 6144, 10752),
        ),
        ({**BASE, "moe_latent_size": 1024}, (128, 8, 1024, 768)),
        ({**BASE, "latent_moe_dim": 1024.0}, (128, 8, 1024, 768)),
        ({**BASE, "latent_moe_dim": "1024"}, (128, 8, 1024, 768)),
        ({**BASE, "latent_moe_dim": [0, 1024]}, (128, 8, 1024, 768)),
        ({**BASE, "moe_latent_size": None}, (128, 8, 2048, 768)),
        ({**BASE, "routed_expert_hidden_size": 512}, (128, 8, 512, 768)),
        (
            {"num_experts": 64, "moe_topk": [8, 8], "hidden_size": 4096,
             "moe_intermediate_size": [0, 3072]},
            (64, 8, 4096, 3072),
        ),
        (
            {**BASE, "moe_intermediate_size": None, "routed_mlp_dim": 320,
             "moe_shared_expert_intermediate_size": 64},
            (128, 8, 2048, 320),
        ),
        ({**BASE, "num_experts": " 128", "hidden_size": 2048.0}, (128, 8, 2048, 768)),
        ({name.upper(): value for name, value in BASE.items()}, (128, 8, 2048, 768)),
    ],
)  # fmt: skip
def test_fields_are_found_by_alias_at_any_level(cli, model, config, expected):
    assert sizes(cli.json("plan", *model(config))) == expected


@pytest.mark.parametrize(
    ("fields", "dtype", "activation"),
    [
        ({}, "bf16", "silu"),
        ({"torch_dtype": "float16", "hidden_activation": "gelu_pytorch_tanh"}, "fp16", "gelu_tanh"),
        ({"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2"}, "bf16", "relu2_no_mul"),
        ({"quantization_config": FP8, "dtype": "bfloat16"}, "fp8_block", "silu"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": {
                "weights": {"type": "float", "num_bits": 8, "block_structure": [128, 128]}}}}},
            "fp8_block", "silu",
        ),
    ],
)  # fmt: skip
def test_dtype_and_activation(cli, model, fields, dtype, activation):
    plan = cli.json("plan", *model({**BASE, **fields}))
    assert (plan["dtype"], plan["activation"]) == (dtype, activation)


FLOAT8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("quantization", "fields", "dtype"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, {}, "fp8_tensor"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, {}, "fp8_tensor"),
        (compressed(FLOAT8 | {"strategy": "tensor"}, FLOAT8), {}, "fp8_tensor"),
        (compressed(FLOAT8 | {"strategy": "channel"}, FLOAT8), {}, "fp8_channel"),
        ({"quant_method": "fbgemm_fp8"}, {}, "fp8_channel"),
        (GPTQ, {}, "int4_g128"),
        (GPTQ | {"desc_act": True, "static_groups": True}, {}, "int4_g128"),
        (AWQ, {}, "int4_g64"),
        (compressed(INT4 | {"actorder": "weight"}), {}, "int4_g32"),
        ({"quant_method": "mxfp4"}, {}, "mxfp4"),
        (compressed(INT4 | {"type": "float"}), {}, "mxfp4"),
        (FP8, {"expert_dtype": "fp4"}, "mxfp4"),
        (FP8, {"model_type": "deepseek_v4"}, "mxfp4"),
        (FP8, {"model_type": "deepseek_v4", "expert_dtype": "fp8"}, "fp8_block"),
        (FP8 | {"moe_quant_algo": "NVFP4"}, {}, "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, {}, "nvfp4"),
        (compressed(INT4 | {"type": "float", "group_size": 16}), {}, "nvfp4"),
    ],
)
def test_each_format_is_recognised_and_has_a_default(cli, model, quantization, fields, dtype):
    flags = [*model({**BASE, **fields, "quantization_config": quantization}), "--device", H100]
    assert cli.json("plan", *flags)["dtype"] == dtype
    shipped = dtype in ("fp8_block", "fp8_channel", "int4_g128", "nvfp4")
    assert cli.json("lookup", *flags, "--tokens", 64)["match"] == ("default", "exact")[shipped]


@pytest.mark.parametrize(
    ("flag", "dtype"), [("--dtype=fp8_w8a8", "fp8_tensor"), ("--per-channel-quant", "fp8_channel")]
)
def test_the_scripts_words_for_fp8_name_formats(cli, model, flag, dtype):
    assert cli.json("plan", *model(BASE), flag)["dtype"] == dtype


INT8 = {"type": "int", "num_bits": 8}


@pytest.mark.parametrize(
    ("quantization", "dtype"),
    [
        (compressed(INT8 | {"strategy": "channel"}, INT8), "int8_channel"),
        ({"quant_method": "w8a8_int8"}, "int8_channel"),
        ({"quant_method": "experts_int8"}, "int8_channel_a16"),
        (GPTQ | {"bits": 8}, "int8_g128"),
        (compressed(INT8 | {"strategy": "group", "group_size": 32}), "int8_g32"),
    ],
)
def test_int8_is_recognised_for_the_engines_alone(cli, model, quantization, dtype):
    flags = [*model({**BASE, "quantization_config": quantization}), "--device", H100]
    found = cli.json("lookup", *flags, "--tokens", 64, "--target", "vllm")
    assert (found["dtype"], found["match"]) == (dtype, "default")
    assert "--target vllm" in cli.refused("plan", *flags)


def test_the_engines_halve_gptqs_groups_where_a_rank_cuts_them(cli, model):
    flags = ["--target", "vllm", "--tp", 8]
    plan = cli.json("plan", *model({**BASE, "quantization_config": GPTQ}), *flags)
    assert (plan["ffn"], plan["dtype"], "moe_wna16" in plan["notes"][0]) == (96, "int4_g32", True)
    whole = model({**BASE, "quantization_config": compressed(INT4 | {"group_size": 128})})
    assert "96, does not divide into int4_g128's" in cli.refused("plan", *whole, *flags)


def test_a_nested_config_inherits_the_quantisation(cli, model):
    config = {"quantization_config": FP8, "text_config": {**BASE, "quantization_config": None}}
    assert cli.json("plan", *model(config))["dtype"] == "fp8_block"


def test_a_variant_of_swiglu_is_tuned_as_silu_and_says_so(cli, model):
    plan = cli.json("plan", *model({**BASE, "hidden_act": "swigluoai"}))
    assert plan["activation"] == "silu"
    assert "swigluoai" in plan["notes"][0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tp 4", (128, 8, 192)),
        ("-tp 2 --trust-remote-code --dtype auto", (128, 8, 384)),
        ("--tp-size 4 --enable-expert-parallel", (32, 8, 768)),
        ("--ep 8", (16, 8, 768)),
        ("--tp 2 --ep 8 --target vllm", (16, 8, 768)),
        ("--tp-size 8 --ep-size 2 --target sglang", (64, 8, 192)),
        ("--ep 32", (4, 4, 768)),
        ("--tp 5 --ffn 160 --top-k 4", (128, 4, 160)),
    ],
)
def test_a_ranks_share(cli, model, flags, expected):
    plan = cli.json("plan", *model(BASE), *flags.split())
    assert (plan["experts"], plan["top_k"], plan["ffn"]) == expected


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({}, "--target sglang", (257, 9)),
        ({}, "--target vllm", (256, 8)),
        ({}, "--target sglang --disable-shared-experts-fusion", (256, 8)),
        ({}, "--target sglang --ep 8", (32, 8)),
        ({}, "--target sglang --ep 8 --enforce-shared-experts-fusion", (33, 9)),
        ({"model_type": "next_month", "n_routed_experts": 160}, "--target sglang", (161, 9)),
        ({"model_type": "kimi_k2", "n_routed_experts": 384}, "--target sglang", (384, 8)),
        ({"moe_shared_expert_intermediate_size": 4096}, "--target sglang", (256, 8)),
    ],
)
def test_shared_experts_count_where_the_engine_fuses_them(cli, model, changes, flags, expected):
    plan = cli.json("plan", *model({**SHARED, **changes}), "--tp", 8, *flags.split())
    assert (plan["experts"], plan["top_k"]) == expected


def test_each_engines_file_follows_its_own_arithmetic(cli, model):
    names = files(cli.json("plan", *model(SHARED), "--tp", 8, "--device", H100))
    assert names["vllm"].startswith("E=256,N=256,device_name=NVIDIA_H100_80GB_HBM3,")
    assert names["sglang"].startswith("E=257,N=256,")


def test_each_target_splits_fp8_blocks_in_its_own_way(cli, model):
    flags = [*model({**BASE, "quantization_config": FP8}), "--dtype", "fp8_w8a8", "--tp"]
    plan = cli.json("plan", *flags, 4, "--device", H100)
    names = files(plan)
    assert plan["dtype"] == "fp8_block64"
    assert names["vllm"].endswith("block_shape=[64,64].json")
    assert names["sglang"].endswith("block_shape=[64, 128].json")
    for name in names.values():
        again = cli.json("plan", name, "--hidden", 2048, "--top-k", 8)
        assert (again["ffn"], again["dtype"], *files(again).values()) == (192, "fp8_block", name)
    typed = cli("plan", *flags, 4).out.splitlines()[0].split()[2:]
    assert files(cli.json("plan", *typed, "--device", H100)) == names
    assert "does not divide into fp8_block's blocks of 128" in cli.refused("plan", *flags, 8)


def test_model_prefix_picks_a_nested_config(cli, model):
    config = {"text_config": BASE, "talker": {"text_config": {**BASE, "hidden_size": 1024}}}
    assert cli.json("plan", *model(config), "--model-prefix", "talker")["hidden"] == 1024
    assert "nowhere" in cli.refused("plan", *model(config), "--model-prefix", "nowhere")


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"num_experts": None}, "", "dense"),
        ({"enable_moe_block": False}, "", "dense"),
        ({"num_experts": "many"}, "", "num_experts"),
        ({"hidden_size": -4}, "", "hidden_size"),
        ({"num_experts_per_tok": None}, "", "--top-k"),
        ({"num_experts_per_tok": 200}, "", "top-k (200)"),
        ({"hidden_act": "novel"}, "", "novel"),
        ({}, "--tp 5", "768, does not divide by 5"),
        ({}, "--ep 3 --target sglang", "128, does not divide by 3"),
        ({}, "--tp 4 --ep 3", "does not divide"),
        ({}, "--tp 0", "--tp"),
        ({}, "--ffn 0", "ffn"),
        ({}, "--tp 4 --ep 2 --target vllm", "vLLM"),
        ({}, "--dtype int4_w4a16", "int4_w4a16"),
        ({}, "--enforce-shared-experts-fusion", "no shared expert"),
        ({}, "--device ../../x --target sglang", "cannot be part of a file name"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, "", "grouped act-order"),
        ({"quantization_config": compressed(INT4 | {"actorder": "group"})}, "", "act-order"),
        ({"quantization_config": compressed(INT4, {"num_bits": 8})}, "", "(4-bit) in blocks"),
        ({"quantization_config": AWQ | {"version": "GEMV"}}, "", "the gemv layout"),
        ({"quantization_config": GPTQ | {"bits": 8}}, "", "gptq (8-bit)"),
        ({"quantization_config": GPTQ | {"group_size": 16}}, "", "[1, 16]"),
        ({"quantization_config": GPTQ}, "--tp 4", "192, does not divide into int4_g128's"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "", "awq (4-bit)"),
        ({"quantization_config": {**FP8, "weight_block_size": [1, 32]}}, "", "[1, 32]"),
    ],
)
def test_refusals_name_their_cause(cli, model, changes, flags, cause):
    assert cause in cli.refused("plan", *model({**BASE, **changes}), *flags.split())


def test_flags_stand_in_for_what_is_unsupported_or_missing(cli, model):
    config = {"hidden_size": 64, "hidden_act": "novel", "quantization_config": {"bits": 3}}
    flags = "--experts 4 --top-k 2 --ffn 32 --dtype float16 --activation gelu_no_mul"
    plan = cli.json("plan", *model(config), *flags.split())
    assert (*sizes(plan), plan["dtype"], plan["activation"]) == (
        4,
        2,
        64,
        32,
        "fp16",
        "gelu_no_mul",
    )


def test_an_incomplete_shape_names_the_missing_flags(cli):
    assert "--top-k, --ffn" in cli.refused("plan", "--experts", 8, "--hidden", 64)
    assert "--model" in cli.refused("plan", "--experts", 8, "--tp", 2)


@pytest.mark.parametrize(
    "line",
    [VLLM_LINE, f"\x1b[33m{VLLM_LINE}\x1b[0m\r\n", VLLM_LINE.replace("H200,d", "H200,\n  d")],
)
def test_a_warning_gives_back_its_own_file_name(cli, line):
    plan = cli.json("plan", line, "--hidden", 4096, "--top-k", 8)
    assert (plan["target"], *sizes(plan)) == ("vllm", 16, 8, 4096, 1536)
    assert files(plan) == {"vllm": BLOCK_NAME}


def test_a_warning_and_a_model_together_reveal_a_fused_expert(cli, model):
    plan = cli.json("plan", SGLANG_LINE, *model(SHARED))
    assert (plan["target"], *sizes(plan)) == ("sglang", 257, 9, 7168, 256)
    assert cli.json("plan", SGLANG_LINE.replace("257", "256"), *model(SHARED))["top_k"] == 8


def test_a_warning_asks_at_a_terminal_and_names_flags_elsewhere(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(VLLM_LINE))
    assert "--top-k and --hidden" in cli.refused("plan", "-")

    terminal = io.StringIO("8\n4096\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    assert sizes(cli.json("plan", VLLM_LINE)) == (16, 8, 4096, 1536)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hello", "not an engine's"),
        (VLLM_LINE + SGLANG_LINE, "2 different tables"),
        ("E=1," * 20_000, "at most"),
    ],
    ids=["other text", "two lines", "too long"],
)
def test_unusable_warnings(cli, line, cause):
    assert cause in cli.refused("plan", line, "--hidden", 4096, "--top-k", 8)


def test_a_warning_for_a_format_that_cannot_be_tuned_is_refused_by_tune_alone(cli):
    flags = [VLLM_LINE.replace("fp8_w8a8", "int8_w8a8"), "--hidden", 4096, "--top-k", 8]
    assert "int8_w8a8" in cli.refused("tune", *flags)
    assert files(cli.json("plan", *flags)) == {"vllm": BLOCK_NAME.replace("fp8", "int8")}


def test_block_sizes_saved_as_text_or_decimals_are_read(cli, model):
    quant = FP8 | {"weight_block_size": ["128", 128.0]}
    assert cli.json("plan", *model(BASE | {"quantization_config": quant}))["dtype"] == "fp8_block"


def test_mistrals_own_parameter_file_is_read(cli, model):
    params = {"dim": 4096, "hidden_dim": 14336, "moe": {"num_experts": 8, "num_experts_per_tok": 2}}
    assert sizes(cli.json("plan", *model(params))) == (8, 2, 4096, 14336)


def test_a_warning_beside_another_model_gets_a_note(cli, model):
    assert "another model" in str(cli.json("plan", SGLANG_LINE, *model(BASE))["notes"])
    assert "another model" not in str(cli.json("plan", SGLANG_LINE, *model(SHARED))["notes"])
