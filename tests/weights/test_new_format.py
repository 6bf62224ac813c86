"""A weight format that exists only in this file goes through the whole product."""

import json

import pytest
import torch

from moetune import targets, weights
from moetune.db.store import Store
from moetune.errors import IllegalConfigError, InputError
from moetune.ops import get_op
from moetune.spec import Config, Entry, Key, Origin, Shape
from moetune.targets import Target, get_target
from moetune.weights import WeightFormat

GROUP = 16
DEVICE = "NVIDIA H200"
SIZES = 4, 2, 64, 32
LAYER = ["--experts", 4, "--top-k", 2, "--hidden", 64, "--ffn", 32, "--device", DEVICE]
MODEL = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "hidden_size": 64,
    "hidden_act": "silu",
    "moe_intermediate_size": 64,
    "quantization_config": {"quant_method": "toy", "bits": 7, "group_size": GROUP},
}


class Int7(WeightFormat):
    name = "int7_g16"
    aliases = ("toy7",)
    bits = 7
    storage_dtype = "int8"
    token_dtype = "float16"
    scale_block = (1, GROUP)
    tolerance = 0.01

    def announced_by(self, quantization):
        return (quantization.number, quantization.block) == ("int7", self.scale_block)

    def quantize(self, weights):
        groups = weights.float().unflatten(-1, (-1, GROUP))
        scales = groups.abs().amax(-1) / 63
        return (groups / scales[..., None]).round().flatten(-2).to(torch.int8), scales

    def dequantize(self, values, scales):
        return values.float() * scales.repeat_interleave(GROUP, -1)


class Int7Target(Target):
    name = "toy"
    binding = "unused"
    dtypes = (Int7.name,)

    def default_config(self, device, shape, tokens):
        return Config({"rows": 16})

    def check_config(self, config, device, shape):
        if config.get("rows") not in (16, 32):
            raise IllegalConfigError("rows must be 16 or 32")

    def search_space(self, device, shape, tokens):
        return {"tile": [Config({"rows": rows}) for rows in (16, 32)]}

    def revision(self, shape=None, config=None):
        return "1"


class SeededDraws:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *size, std=1.0):
        return (torch.randn(size, generator=self.generator) * std).half()

    def expert_ids(self, tokens):
        return torch.rand(tokens, 4, generator=self.generator).argsort()[:, :2].int()


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    return "--model", tmp_path


@pytest.fixture
def shape(monkeypatch):
    """A layer in the new format, which is registered for this test alone."""
    monkeypatch.setattr(weights, "_FORMATS", dict(weights._FORMATS))
    monkeypatch.setattr(targets, "_loaded", {**targets._loaded, "toy": Int7Target()})
    weights.register(Int7())
    return Shape(*SIZES, Int7.name)


def test_plan_reads_it_from_a_config(cli, shape, model):
    plan = cli.json("plan", *model, "--tp", 2, "--target", "toy")
    assert (plan["dtype"], plan["ffn"], plan["notes"]) == (Int7.name, 32, [])
    assert cli.json("plan", *LAYER, "--dtype", "TOY7")["dtype"] == Int7.name
    assert "blocks of 16" in cli.refused("plan", *model, "--tp", 8, "--target", "toy")
    assert Int7.name in cli.refused("plan", *LAYER, "--dtype", "int3")


def test_kernels_that_lack_it_say_so_by_name(cli, shape, model):
    with pytest.raises(InputError, match=f"native target takes .*, not {Int7.name}"):
        get_target("native").check_shape(shape)
    plan = cli.json("plan", *model)
    assert f"not {Int7.name}" in plan["notes"][0]
    for engine in plan["engines"].values():
        assert engine["file"] is None
        assert f"reads no table for {Int7.name}" in engine["notes"][0]
    assert Int7.name in cli.refused("lookup", *LAYER, "--tokens", 8, "--dtype", Int7.name)


def test_the_store_and_lookup_take_it(cli, shape, tmp_path):
    key = Key.of(DEVICE, shape, 8, "toy")
    row = Entry(key, Config({"rows": 32}), Origin.MEASURED, 50.0, created_at=1e9)
    with Store() as store:
        store.offer([row])
        assert store.table().entries == (row,)
    cli.json("export", "--out", tmp_path / "table.csv")
    copy = ["--db", tmp_path / "copy.db"]
    cli.json("import", tmp_path / "table.csv", *copy)
    lookup = ["lookup", *LAYER, "--dtype", Int7.name, "--target", "toy", *copy, "--tokens"]
    answers = [cli.json(*lookup, tokens) for tokens in (8, 4096)]
    assert [(found["match"], found["config"]) for found in answers] == [
        ("exact", {"rows": 32}),
        ("default", {"rows": 16}),
    ]


def test_the_reference_computes_with_it(shape):
    op, draws = get_op("experts"), SeededDraws()
    inputs = op.draw_inputs(shape, 5, op.draw_weights(shape, draws), draws)
    assert (inputs.w_up.dtype, inputs.w_up_scale.shape) == (torch.int8, (4, 64, 64 // GROUP))

    expected = torch.zeros(5, shape.hidden)
    for token, experts in enumerate(inputs.topk_ids.tolist()):
        for expert, weight in zip(experts, inputs.topk_weights[token], strict=True):
            w_up = inputs.w_up[expert] * inputs.w_up_scale[expert].repeat_interleave(GROUP, 1)
            w_down = inputs.w_down[expert] * inputs.w_down_scale[expert].repeat_interleave(GROUP, 1)
            gate, up = (w_up @ inputs.hidden[token].float()).chunk(2)
            expected[token] += weight * (w_down @ (gate * gate.sigmoid() * up))
    torch.testing.assert_close(op.reference(shape, inputs), expected, rtol=1e-4, atol=1e-4)


def test_unregistered_it_is_refused_with_the_known_formats(cli, model):
    message = cli.refused("plan", *model)
    assert "toy (7-bit) in blocks of [1, 16]" in message
    assert ", ".join(weights.dtypes()) in message
    assert Int7.name not in weights.dtypes()
    assert "toy" not in targets.target_names()
