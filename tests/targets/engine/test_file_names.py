"""`plan`'s file names against those that the engines' own functions give. Neither is installed."""

import json
from types import SimpleNamespace as Namespace
from unittest.mock import MagicMock

import pytest

from moetune.cli.plan import plan
from moetune.cli.shape import ShapeFlags
from moetune.errors import InputError
from tests.engine_functions import needs_sources, theirs

pytestmark = needs_sources
VLLM = "vllm/model_executor/layers/fused_moe/"
SGLANG = "sglang/srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py"
HIDDEN, WIDTH, BLOCK = 2048, 1536, [128, 128]


def compressed(weights, activations):
    group = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
# Each checkpoint's quantisation, and what an engine then passes to its kernel.
FORMATS = {
    "16 bits": (None, {}),
    "block FP8": (
        {"quant_method": "fp8", "weight_block_size": BLOCK},
        {"flag": "use_fp8_w8a8", "block": BLOCK, "splits_blocks": True},
    ),
    "compressed block FP8": (
        compressed(FP8 | {"strategy": "block", "block_structure": BLOCK}, FP8),
        {"flag": "use_fp8_w8a8", "block": BLOCK},
    ),
    "per-tensor FP8": ({"quant_method": "fp8"}, {"flag": "use_fp8_w8a8"}),
    "ModelOpt FP8": ({"quant_algo": "FP8"}, {"flag": "use_fp8_w8a8"}),
    "per-channel FP8": (
        compressed(FP8 | {"strategy": "channel"}, FP8),
        {"flag": "use_fp8_w8a8", "per_channel": True},
    ),
    "int8": (
        compressed(INT8 | {"strategy": "channel"}, INT8),
        {"flag": "use_int8_w8a8", "per_channel": True},
    ),
    "int8 weights": (
        {"quant_method": "gptq", "bits": 8, "group_size": 32},
        {"flag": "use_int8_w8a16", "block": [0, 32]},
    ),
    "GPTQ in groups of 128": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        {"flag": "use_int4_w4a16", "block": [0, 128], "halves_groups": True},
    ),
    "AWQ": (
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        {"flag": "use_int4_w4a16", "block": [0, 32]},
    ),
    "compressed int4": (
        compressed({"type": "int", "num_bits": 4, "group_size": 128}, None),
        {"flag": "use_int4_w4a16", "block": [0, 128]},
    ),
}
# Torch's name for a GPU, and what vLLM's platform finds: NVML's name, or the PCI id on ROCm.
DEVICES = {
    "NVIDIA H100 80GB HBM3": "NVIDIA H100 80GB HBM3",
    "NVIDIA H100 80GB HBM3 MIG 3g.40gb": "NVIDIA H100 80GB HBM3",
    "NVIDIA A100-SXM4-40GB MIG 1g.5gb+me": "NVIDIA A100-SXM4-40GB",
    "NVIDIA H200 MIG 1c.2g.35gb": "NVIDIA H200",
    "NVIDIA H200 NVL": "NVIDIA H200 NVL",
    "NVIDIA H200-141C": "NVIDIA H200-141C",
    "NVIDIA GH200 144G HBM3e": "NVIDIA GH200 144G HBM3e",
    "NVIDIA H20-3e": "NVIDIA H20-3e",
    "Intel(R) Arc(TM) Pro B60 Graphics": "Intel(R) Arc(TM) Pro B60 Graphics",
    "AMD Instinct MI355X": "AMD Instinct MI355X",
    "AMD Instinct MI300A": "0x74a0",
    "AMD Instinct MI300X": "0x74a1",
    "AMD Instinct MI300X VF": "0x74b5",
    "AMD Instinct MI300X HF": "0x74a9",
    "AMD Instinct MI308X": "0x74a2",
    "AMD Instinct MI325X VF": "0x74b9",
    "Radeon RX 7900 XTX": "0x744c",
    "AMD Radeon 890M Graphics": "0x150e",
    "Radeon 8060S Graphics": "0x1586",
    "AMD Radeon RX 9070 XT": "0x7550",
    "AMD Radeon AI PRO R9700": "0x7551",
}


def stored_width(width, how):
    return width // 2 if how.get("flag") == "use_int4_w4a16" else width


def cuts_a_group(width, how):
    """Which the loaders refuse, though `moe_wna16` first halves the groups, down to 32."""
    rows, group = how.get("block") or BLOCK
    return rows == 0 and width % (32 if how.get("halves_groups") else group) != 0


def vllm_ranks(experts, tp, dp, expert_parallel):
    """The expert counts of the ranks, and into how many parts each expert is cut."""
    config = MagicMock(side_effect=Namespace)
    config.flatten_tp_across_dp_and_pcp = theirs(
        VLLM + "config.py", "flatten_tp_across_dp_and_pcp", get_tensor_model_parallel_rank=int
    )
    scope = {"FusedMoEParallelConfig": config, "get_dp_group": lambda: Namespace(rank_in_group=0)}
    flags = MagicMock(enable_expert_parallel=expert_parallel)
    split = theirs(VLLM + "config.py", "make", **scope)(tp, 1, dp, 1, flags)
    place = theirs(VLLM + "expert_map_manager.py", "determine_expert_map")
    return {place(split.ep_size, rank, experts)[0] for rank in range(split.ep_size)}, split.tp_size


def vllm_names(device, how, experts, tp, dp, expert_parallel):
    counts, parts = vllm_ranks(experts, tp, dp, expert_parallel)
    width, block = WIDTH // parts, how.get("block")
    if cuts_a_group(width, how):
        return set()
    if block == BLOCK and width % 128:
        rank = Namespace(intermediate_size_per_partition=width, tp_size=parts, hidden_dim=HIDDEN)
        block = theirs(VLLM + "oracle/fp8.py", "refine_fp8_moe_block_shape")(rank, block)
        if not (block and how.get("splits_blocks")):
            return set()
    found = DEVICES[device]
    found = theirs("vllm/platforms/rocm.py", "_ROCM_DEVICE_ID_NAME_MAP").get(found, found)
    spell = theirs(
        "vllm/utils/platform_utils.py",
        "get_device_name_as_file_name",
        current_platform=Namespace(get_device_name=lambda _: found),
    )
    flags = {how["flag"]: True} if how.get("flag") not in (None, "use_int8_w8a8") else {}
    word = theirs(VLLM + "config.py", "_get_config_dtype_str")("bf16", **flags)
    sizes = theirs(VLLM + "fused_moe.py", "_moe_config_shape")
    name = theirs(VLLM + "fused_moe.py", "get_config_file_name", get_device_name_as_file_name=spell)
    return {name(*sizes((e, HIDDEN, stored_width(width, how)), word), word, block) for e in counts}


def sglang_names(device, how, experts, tp, ep):
    if experts % ep:
        return set()
    width, block = WIDTH // (tp // ep), how.get("block")
    if cuts_a_group(width, how):
        return set()
    if block == BLOCK and width % 128:
        blocks = theirs("sglang/srt/layers/quantization/fp8.py", "_tp_refined_moe_block_sizes")(
            weight_block_size=block,
            intermediate_size_per_partition=width,
            moe_tp_size=tp // ep,
            hidden_size=HIDDEN,
            runner_backend=Namespace(is_triton=lambda: True),
            activation="silu",
        )
        if not (blocks and how.get("splits_blocks")):
            return set()
        block = blocks[0]
    word = theirs(SGLANG, "get_config_dtype_str")("bf16", **({how["flag"]: True} if how else {}))
    name = theirs(SGLANG, "get_config_file_name", get_device_name=lambda: device)
    return {name(experts // ep, stored_width(width, how), word, block, how.get("per_channel"))}


@pytest.fixture
def ours(tmp_path, capsys):
    def planned(flags, engine, device):
        plan.__wrapped__(flags, engine, device, as_json=True)
        layers = json.loads(capsys.readouterr().out)["layers"]
        return {layer["engines"][engine]["file"] for layer in layers}

    def names(engine, device, quantization, experts, **split):
        sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": experts}
        config = sizes | {"num_experts_per_tok": 2, "quantization_config": quantization}
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            found = planned(ShapeFlags(model=str(tmp_path), **split), engine, device)
        except InputError:
            return set()
        for name in found:  # and a warning that asks for the file leads back to it
            assert planned(ShapeFlags(warning=name, model=str(tmp_path)), engine, None) == {name}
        return found

    return names


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("experts", [128, 60])
def test_every_format_under_every_split(ours, name, experts):
    (quantization, how), device = FORMATS[name], "NVIDIA H200 NVL"
    for tp, dp in [(1, 1), (4, 1), (8, 1), (2, 4), (1, 8), (8, 2), (8, 4)]:
        for on in (False, True):
            split = {"tp": tp, "dp": dp, "expert_parallel": on}
            expected = vllm_names(device, how, experts, **split)
            assert ours("vllm", device, quantization, experts, **split) == expected, split
    for tp, ep in [(1, 1), (4, 1), (8, 1), (16, 1), (32, 1), (8, 8), (8, 2), (16, 2)]:
        expected = sglang_names(device, how, experts, tp, ep)
        assert ours("sglang", device, quantization, experts, tp=tp, ep=ep) == expected, (tp, ep)


@pytest.mark.parametrize("device", DEVICES)
def test_every_family_of_devices(ours, device):
    for quantization, how in FORMATS.values():
        assert ours("vllm", device, quantization, 8) == vllm_names(device, how, 8, 1, 1, False)
        assert ours("sglang", device, quantization, 8) == sglang_names(device, how, 8, 1, 1)


def test_every_amd_card_that_vllm_renames_is_covered():
    renamed = theirs("vllm/platforms/rocm.py", "_ROCM_DEVICE_ID_NAME_MAP")
    assert {renamed[key] for key in DEVICES.values() if key in renamed} == set(renamed.values())
