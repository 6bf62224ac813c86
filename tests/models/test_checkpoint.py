"""Checkpoints that each format's own library packs, read and run by `Experts.from_checkpoint`."""

import json

import numpy
import pytest
import torch

import moetune
from moetune.errors import InputError
from moetune.ops import reference
from moetune.weights import BLOCK_FP8, MXFP4
from tests.engine_functions import needs_sources, theirs
from tests.runtime.layers import PLACE

EXPERTS, HIDDEN, FFN = 3, 256, 128
PREFIX = "model.layers.0.mlp.experts"
NAMES = ("gate_proj", "up_proj", "down_proj")
CONFIG = {
    "num_experts": EXPERTS, "num_experts_per_tok": 2, "hidden_size": HIDDEN,
    "moe_intermediate_size": FFN, "hidden_act": "silu", "dtype": "float16",
}  # fmt: skip
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def floats(rows, columns):
    """Sizes differ between rows, groups and matrices, so that a misplaced scale shows."""
    sizes = torch.rand(rows, columns // 16).mul(3).exp2().repeat_interleave(16, 1)
    return torch.randn(rows, columns) * sizes * (0.5 + torch.rand(())) / (4 * columns**0.5)


def checkpoint(pack, names=NAMES):
    """`pack` turns floats into a matrix's tensors and the weights that those stand for."""
    tensors, meant = {}, {name: [] for name in names}
    for expert in range(EXPERTS):
        for name in names:
            stored, weights = pack(floats(*((HIDDEN, FFN) if name == names[-1] else (FFN, HIDDEN))))
            tensors |= {f"{PREFIX}.{expert}.{name}.{key}": value for key, value in stored.items()}
            meant[name].append(weights.float())
    *ups, down = (torch.stack(matrices) for matrices in meant.values())
    return tensors, torch.cat(ups, 1), down


def read(tensors, quantization=None, **fields):
    config = CONFIG | {"quantization_config": quantization} | fields
    return moetune.Experts.from_checkpoint(tensors, PREFIX, config)


def assert_runs_as(experts, w_up, w_down, **options):
    """The direct kernels round no activation to FP8, so the bound is tight in every format."""
    hidden, weights = torch.randn(2, HIDDEN).half(), torch.rand(2, 2) + 0.5
    ids = torch.tensor([[0, 2], [1, 0]])
    direct = {"block_m": 1, "block_n": 64, "block_k": 256, "stages": 1, "warps": 4}
    config = {f"{part}_{name}": direct[name] for part in ("up", "down") for name in direct}
    config |= {"sched_block": 64, "sched_threads": 128}
    out = experts.to(PLACE)(hidden.to(PLACE), weights.to(PLACE), ids.to(PLACE), config=config)
    expected = reference.fused_experts(hidden, w_up, w_down, weights, ids, **options)
    assert reference.output_error(out.cpu(), expected) < 1e-2


def compressed_tensors(preset, **changes):
    """The library's packer for one of its presets, and the config that it would write."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme).value
    )

    def pack(weights):
        if args.group_size:
            runs = weights.unflatten(1, (-1, args.group_size))
        elif args.block_structure:
            runs = weights.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
        else:
            runs = weights[:, None] if args.strategy == "channel" else weights.view(1, -1)
        state = {"weight": weights}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weights.min(), weights.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            runs.amin(-1), runs.amax(-1), args, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return pack, {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("preset", "changes", "dtype"),
    [
        ("W4A16", {}, "int4_g128"),
        ("W4A16", {"group_size": 32}, "int4_g32"),
        ("W4A16_ASYM", {"group_size": 64}, "int4_g64"),
        ("FP8", {}, "fp8_tensor"),
        ("FP8_DYNAMIC", {}, "fp8_channel"),
        ("FP8_BLOCK", {}, "fp8_block"),
        ("MXFP4A16", {}, "mxfp4"),
        ("NVFP4A16", {}, "nvfp4"),
        ("NVFP4", {}, "nvfp4"),
    ],
)
def test_compressed_tensors(preset, changes, dtype):
    pack, quantization = compressed_tensors(preset, **changes)
    tensors, w_up, w_down = checkpoint(pack)
    experts = read(tensors, quantization)
    assert experts.dtype == dtype
    assert_runs_as(experts, w_up, w_down)


def test_modelopt_multiplies_by_the_global_scale():
    """Its tensors are made from compressed-tensors', as vLLM's two loaders relate them."""
    pack, _ = compressed_tensors("NVFP4A16")

    def as_modelopt(weights):
        stored, meant = pack(weights)
        return {
            "weight": stored["weight_packed"],
            "weight_scale": stored["weight_scale"],
            "weight_scale_2": 1 / stored["weight_global_scale"][0],
        }, meant

    tensors, w_up, w_down = checkpoint(as_modelopt)
    assert_runs_as(read(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}), w_up, w_down)


def vllm_packers():
    path = "vllm/model_executor/layers/quantization/utils/quant_utils.py"
    scope = {"torch": torch, "numpy": numpy}
    for name in ("get_pack_factor", "pack_rows", "pack_cols", "gptq_pack", "awq_pack"):
        scope[name] = theirs(path, name, **scope)
    return scope


def random_int4(rows, columns, symmetric=False):
    """Codes [K, N], zero points and scales [K / 64, N], and the weights [N, K]."""
    codes, groups = torch.randint(16, (columns, rows)), (columns // 64, rows)
    zeros = torch.full(groups, 8) if symmetric else torch.randint(16, groups)
    scales = (torch.rand(groups).mul(3).exp2() / (24 * columns**0.5)).half()
    weights = (codes - zeros.repeat_interleave(64, 0)) * scales.float().repeat_interleave(64, 0)
    return codes, zeros, scales, weights.T


@needs_sources
@pytest.mark.parametrize(
    "changes", [{}, {"sym": False}, {"sym": False, "checkpoint_format": "gptq_v2"}], ids=str
)
def test_gptq(changes):
    packers = vllm_packers()

    def pack(like):
        rows, columns = like.shape
        codes, zeros, scales, weights = random_int4(rows, columns, symmetric=not changes)
        stored_zeros = zeros if "checkpoint_format" in changes else (zeros - 1) % 16
        return {
            "qweight": packers["gptq_pack"](codes, 4, columns, rows),
            "qzeros": packers["pack_cols"](stored_zeros, 4, *zeros.shape),
            "scales": scales,
            "g_idx": torch.arange(columns).int() // 64,
        }, weights

    tensors, w_up, w_down = checkpoint(pack, ("w1", "w3", "w2"))
    assert_runs_as(read(tensors, GPTQ | changes), w_up, w_down)
    tensors[f"{PREFIX}.2.w2.g_idx"] = torch.arange(FFN) % 2
    with pytest.raises(InputError, match=r"experts\.2\.w2 is in grouped act-order"):
        read(tensors, GPTQ | changes)


@needs_sources
def test_awq():
    packers = vllm_packers()

    def pack(like):
        codes, zeros, scales, weights = random_int4(*like.shape)
        qweight, qzeros = (packers["awq_pack"](x, 4, *x.shape) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weights

    tensors, w_up, w_down = checkpoint(pack)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    assert_runs_as(read(tensors, awq), w_up, w_down)


@pytest.mark.parametrize("quantized", [True, False])
def test_gpt_oss_matches_transformers(quantized):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = transformers.GptOssConfig(hidden_size=96, intermediate_size=160, num_local_experts=3)
    config._experts_implementation = "eager"
    model, tensors = GptOssExperts(config), {}
    for name in ("gate_up_proj", "down_proj"):
        _, columns, rows = getattr(model, name).shape
        blocks = torch.randint(256, (3, rows, columns // 32, 16)).byte()
        scales = torch.randint(121, 126, blocks.shape[:3]).byte()
        getattr(model, name).data = convert_moe_packed_tensors(blocks, scales).cpu().float()
        tensors[f"{name}_bias"] = getattr(model, f"{name}_bias").data.normal_()
        if quantized:
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            tensors[name] = getattr(model, name).data.half()
    experts = moetune.Experts.from_checkpoint(tensors, "", config.to_dict()).to(PLACE)
    assert experts.dtype == ("mxfp4" if quantized else "fp16")
    hidden, weights, ids = torch.randn(4, 96).half(), torch.rand(4, 2), torch.randint(3, (4, 2))
    out = experts(hidden.to(PLACE), weights.to(PLACE), ids.to(PLACE)).cpu()
    assert reference.output_error(out, model(hidden.float(), ids, weights).detach()) < 3e-3


def test_deepseek_v4_says_fp8_and_has_mxfp4_experts_with_a_limit():
    def pack(weights):
        values, scales = MXFP4.quantize(weights)
        stored = {"weight": values.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
        return stored, MXFP4.dequantize(values, scales)

    tensors, w_up, w_down = checkpoint(pack, ("w1", "w3", "w2"))
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    experts = read(tensors, fp8, model_type="deepseek_v4", swiglu_limit=0.5)
    assert_runs_as(experts, w_up, w_down, limit=0.5)


def test_block_fp8_from_a_folder_with_a_safetensors_file(tmp_path):
    files = pytest.importorskip("safetensors.torch")

    def pack(weights):
        values, scales = BLOCK_FP8.quantize(weights)
        return {"weight": values, "weight_scale_inv": scales}, BLOCK_FP8.dequantize(values, scales)

    tensors, w_up, w_down = checkpoint(pack)
    files.save_file(tensors, tmp_path / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": fp8}))
    saved = files.load_file(tmp_path / "model.safetensors")
    assert_runs_as(moetune.Experts.from_checkpoint(saved, f"{PREFIX}.", tmp_path), w_up, w_down)


def plain(weights):
    return {"weight": weights.half()}, weights.half()


def test_a_layer_that_the_quantiser_skipped_and_experts_without_a_gate():
    tensors, w_up, w_down = checkpoint(plain, NAMES[1:])
    experts = read(tensors, GPTQ, hidden_act="relu2")
    assert experts.dtype == "fp16"
    assert_runs_as(experts, w_up, w_down, activation="relu2_no_mul")


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_in_one_tensor_in_either_order(transposed):
    _, w_up, w_down = checkpoint(plain)
    stored = [w.half().mT.contiguous() if transposed else w.half() for w in (w_up, w_down)]
    tensors = dict(zip((f"{PREFIX}.gate_up_proj", f"{PREFIX}.down_proj"), stored, strict=True))
    assert_runs_as(read(tensors), w_up, w_down)


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_act": None}, {"hidden_act": "situ"}, {"swiglu_limit": 7},
        {"swiglu_limits": [0, 7]},
        {"activation_clamp_value": 5}, {"hidden_act": "swigluoai", "swiglu_alpha": 1.5},
    ],
    ids=str,
)  # fmt: skip
def test_an_activation_that_the_config_leaves_open_is_never_guessed(fields):
    tensors, w_up, w_down = checkpoint(plain)
    with pytest.raises(InputError, match="give activation="):
        read(tensors, **fields)
    given = {"activation": "swiglu_step", "limit": 0.5}
    experts = moetune.Experts.from_checkpoint(tensors, PREFIX, CONFIG | fields, **given)
    assert_runs_as(experts, w_up, w_down, **given)


def test_faults_in_a_checkpoint_are_named():
    tensors, *_ = checkpoint(plain)
    last = f"{PREFIX}.2.up_proj.weight"
    words = {name.replace("weight", "qweight"): one for name, one in tensors.items()}
    for faulty, quantization, fields, message in (
        ({}, None, {}, "no tensor is named like"),
        ({k: v for k, v in tensors.items() if k != last}, None, {}, f"has no {last}"),
        (tensors | {last: tensors[last][1:]}, None, {}, "differ in the shape"),
        (tensors, None, {"num_experts": 2}, "more than the config's 2 experts"),
        (tensors, None, {"hidden_act": "relu2"}, "has a gate"),
        (words, GPTQ, {}, "is not laid out as int4_g64"),
        (words, GPTQ | {"bits": 8}, {}, r"gptq \(8-bit\).*only the engines' kernels"),
        (words, GPTQ | {"quant_method": "auto-round"}, {}, "not as auto-round does"),
        (words, None, {}, "names no quantisation"),
    ):
        with pytest.raises(InputError, match=message):
            read(faulty, quantization, **fields)
