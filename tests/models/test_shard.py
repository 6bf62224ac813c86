"""What the engines' model classes and splits make of a config, and what `plan` admits to guess."""

import json

import pytest

from moetune.bench.seeded_model import GPT_OSS_20B
from moetune.cli.shape import ShapeFlags
from tests.models.test_plan import BASE, FP8, SHARED, files

STATED = BASE | {"hidden_act": "silu", "dtype": "bfloat16"}
SILENT = BASE | {"dtype": "bfloat16"}


@pytest.fixture
def layer(model):
    """The first rank's layer. Most cases need no whole command."""

    def read(config, target="native", **flags):
        return ShapeFlags(model=str(model(config)[1]), **flags).layers(target)[0]

    return read


@pytest.mark.parametrize(
    ("config", "field", "value", "note"),
    [
        (SILENT, "activation", "silu", "--activation"),
        (SILENT | {"hidden_act": "relu2"}, "activation", "relu2_no_mul", "--activation relu2"),
        (BASE | {"hidden_act": "silu"}, "dtype", "bf16", "--dtype"),
        (STATED | {"expert_latent_dim": 512}, "hidden", 512, "--hidden"),
        (STATED | {"expert_input_dim": 512}, "hidden", 2048, "--hidden 512"),
        (STATED | {"latent_size": 512}, "hidden", 2048, "--hidden 512"),
        (STATED | {"moe_intermediate_size": None, "routed_mlp_dim": 320}, "ffn", 320, "--ffn"),
    ],
)
def test_a_guess_names_the_flag_that_changes_it(layer, config, field, value, note):
    found = layer(config)
    assert getattr(found, field) == value
    assert [note in text for text in found.notes] == [True]
    assert layer(config, **{field: value}).notes == ()


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        (STATED | {"kv_latent_dim": 512, "latent_patch_size": 2}, "hidden", 2048),
        (SILENT | {"model_type": "ergo"}, "activation", "relu2_no_mul"),
        (SILENT | {"model_type": "nemotron_h"}, "activation", "relu2_no_mul"),
        (STATED | {"model_type": "nemotron_h"}, "activation", "silu_no_mul"),
        (STATED | {"architectures": ["Grok1ForCausalLM"]}, "activation", "gelu"),
        (SILENT | {"model_type": "gemma4_text"}, "activation", "gelu_tanh"),
        (STATED | {"model_type": "zaya"}, "ffn", 384),
        (STATED | {"model_type": "deepseek_v4", "quantization_config": FP8}, "dtype", "mxfp4"),
    ],
)
def test_what_a_model_class_fixes_is_no_guess(layer, config, field, value):
    found = layer(config, "sglang")
    assert (getattr(found, field), found.notes) == (value, ())


UNQUANTIZED_SHARED = {
    "quant_method": "compressed-tensors",
    "ignore": ["re:.*shared_experts.*"],
    "config_groups": {"a": {"weights": {"type": "float", "num_bits": 8}}},
}


@pytest.mark.parametrize(
    ("name", "changes", "ep", "fused"),
    [
        ("BailingMoeV3ForCausalLM", {}, 1, 1),
        ("BailingMoeV3ForCausalLM", {}, 8, 1),
        ("BailingMoeV2ForCausalLM", {}, 1, 0),
        ("Qwen3NextForCausalLM", {}, 8, 1),
        ("Qwen3_5MoeForCausalLM", {}, 1, 0),
        ("Glm4MoeForCausalLM", {"n_routed_experts": 160}, 1, 1),
        ("Glm4MoeForCausalLM", {"n_routed_experts": 160}, 8, 0),
        ("GlmMoeDsaForCausalLM", {}, 1, 1),
        ("GlmMoeDsaForCausalLM", {"n_routed_experts": 128}, 1, 0),
        ("MiniMaxM3SparseForCausalLM", {}, 1, 1),
        ("DeepseekV32ForCausalLM", {}, 1, 0),
        ("Dots1ForCausalLM", {}, 1, 0),
        ("DeepseekV3ForCausalLM", {"quantization_config": UNQUANTIZED_SHARED}, 1, 0),
        (
            "DeepseekV3ForCausalLM",
            {"quantization_config": {"quant_method": "awq", "bits": 4}},
            1,
            0,
        ),
    ],
)
def test_sglang_fuses_by_class_and_either_way_says_so(layer, name, changes, ep, fused):
    config = SHARED | {"architectures": [name]} | changes
    found = layer(config, "sglang", tp=8, ep=ep)
    assert (found.experts, found.top_k) == (config["n_routed_experts"] // ep + fused, 8 + fused)
    assert f"--{'disable' if fused else 'enforce'}-shared-experts-fusion" in str(found.notes)


@pytest.mark.parametrize(
    ("target", "flags", "expected"),
    [
        ("vllm", {"tp": 2, "dp": 2}, (128, 192, None)),
        ("vllm", {"tp": 2, "pcp": 2}, (128, 192, None)),
        ("vllm", {"tp": 2, "dp": 4, "expert_parallel": True}, (16, 768, 8)),
        ("vllm", {"ep": 8, "redundant_experts": 16}, (18, 768, 8)),
        ("native", {"dp": 8, "ep": 8}, (16, 768, 8)),
        ("sglang", {"tp": 2, "dp": 4}, (128, 384, None)),
        ("sglang", {"tp": 8, "ep": 2, "moe_dp": 2}, (64, 384, 2)),
        ("native", {"ep": 32}, (4, 768, 16)),
    ],
)
def test_splits(layer, target, flags, expected):
    found = layer(STATED, target, **flags)
    assert (found.experts, found.ffn, found.ep_size) == expected


def test_another_dtype_than_the_checkpoints_gets_a_note(layer):
    config = STATED | {"quantization_config": FP8}
    assert "may not read a table for bf16" in layer(config, dtype="bf16").notes[0]
    assert layer(config, dtype="fp8_block").notes == ()


def test_vllm_pads_a_narrow_share_of_kimi_k3(layer):
    config = STATED | {"model_type": "kimi_k3"}
    assert [layer(config, target, tp=4).ffn for target in ("vllm", "sglang")] == [256, 192]


@pytest.mark.parametrize(
    ("tp", "ffn", "sglang"), [(1, 2880, None), (2, 1440, 1472), (4, 736, 768), (8, 384, None)]
)
def test_gpt_oss_is_split_by_whole_groups_of_scales(layer, tp, ffn, sglang):
    found = layer(GPT_OSS_20B, tp=tp)
    notes = " ".join(found.notes)
    assert found.ffn == ffn
    assert f"--ffn {sglang} for SGLang" in notes if sglang else "for SGLang" not in notes
    assert layer(GPT_OSS_20B, tp=tp, dtype="bf16").ffn == 2880 // tp


def test_experts_that_the_ranks_do_not_divide_are_two_layers(cli, model):
    flags = [*model(STATED | {"num_experts": 60}), "--tp", 8, "--enable-expert-parallel"]
    layers = cli.json("plan", *flags, "--target", "vllm", "--top-k", 4)["layers"]
    assert [(one["experts"], one["ranks"], one["variant"]) for one in layers] == [
        (8, 4, "ep8"),
        (7, 4, "ep8"),
    ]
    assert [files(one)["vllm"][:4] for one in layers] == ["E=8,", "E=7,"]
    assert "--experts 7" in cli("list", *flags).err


def test_expert_parallelism_needs_no_model(cli):
    flags = ["plan", "--experts", 16, "--top-k", 8, "--hidden", 64, "--ffn", 64]
    assert cli.json(*flags, "--ep", 8)["variant"] == "ep8"
    assert cli.json(*flags, "--tp", 2, "--dp", 2, "--enable-expert-parallel")["variant"] == "ep4"
    assert cli(*flags, "--ep", 8).out.splitlines()[0].endswith("--ep 8")
    assert "--tp" in cli.refused(*flags, "--enable-expert-parallel")


@pytest.mark.parametrize(
    ("flags", "variants"),
    [
        (["--shape", "16,8,64,64", "--ep", 8], ["ep8"]),
        (["--shape", "4,8,64,64", "--ep", 32, "--unordered"], ["ep16-unordered"]),
        (["MODEL", "--top-k", 2, "--ep", 3, "--target", "vllm"], ["ep3", "ep3"]),
    ],
)
def test_tune_is_given_each_ranks_shape(cli, model, monkeypatch, flags, variants):
    def show(requests, *_):
        print(json.dumps([request.shape.variant for request in requests]))
        raise SystemExit

    monkeypatch.setattr("moetune.cli.tune._tune_here", show)
    flags = [*model(STATED), *flags[1:]] if flags[0] == "MODEL" else flags
    assert cli.json("tune", *flags) == variants


def test_a_short_device_name_gets_the_whole_one(cli, model):
    flags = ["plan", *model(STATED), "--device"]
    assert "did you mean NVIDIA H100 80GB HBM3" in cli.refused(*flags, "H100")
    assert "did you mean NVIDIA H100 80GB HBM3" in str(cli.json(*flags, "NVIDIA H100")["notes"])
    assert "NVIDIA_L4.json" in files(cli.json(*flags, "NVIDIA L4"))["vllm"]
