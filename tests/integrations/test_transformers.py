import subprocess
import sys
import warnings
from unittest.mock import Mock

import pytest
import torch

from moetune.errors import InputError
from moetune.integrations import transformers_experts
from moetune.kernels import layer
from moetune.ops import reference
from moetune.spec import Shape
from moetune.weights import BLOCK_FP8
from tests.runtime.layers import PLACE, Layer

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2,
}  # fmt: skip
CONFIGS = {
    "qwen3": lambda **more: transformers.Qwen3MoeConfig(
        **SMALL | {"num_experts": 4, "moe_intermediate_size": 32} | more
    ),
    "mixtral": lambda **more: transformers.MixtralConfig(
        **SMALL | {"num_local_experts": 4, "intermediate_size": 32} | more
    ),
}
REAL = {
    "qwen3": {  # Qwen3-30B-A3B
        "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": True, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128,
    },
    "mixtral": {  # Mixtral-8x7B
        "hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8,
        "num_attention_heads": 32, "num_key_value_heads": 8,
    },
}  # fmt: skip


def build(config, dtype=torch.float32):
    torch.manual_seed(0)
    with torch.device(PLACE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
    return model.eval()


def token_ids(count):
    return torch.randint(64, (1, count), generator=torch.Generator().manual_seed(1)).to(PLACE)


@torch.no_grad()
@pytest.mark.parametrize("name", CONFIGS)
def test_from_pretrained_gives_eager_logits_on_its_own_weights(name, tmp_path, monkeypatch):
    eager = build(CONFIGS[name]())
    eager.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="moetune"
    ).to(PLACE)
    seen, launch = [], layer.fused_experts

    def record(hidden, w_up, w_down, *args, **options):
        seen.extend([w_up.data_ptr(), w_down.data_ptr()])
        return launch(hidden, w_up, w_down, *args, **options)

    monkeypatch.setattr(layer, "fused_experts", record)
    ids = token_ids(7)
    torch.testing.assert_close(model(ids).logits, eager(ids).logits, atol=1e-3, rtol=1e-3)
    assert seen == [p.data_ptr() for key, p in model.named_parameters() if ".experts." in key]


@pytest.mark.parametrize("act", ["swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"])
def test_activations(act):
    block = build(CONFIGS["qwen3"](hidden_act=act, num_hidden_layers=1)).model.layers[0].mlp
    x = Layer.random(dtype=torch.float32)
    with torch.no_grad():
        expected = block(x.hidden[None])
        block.experts.config._experts_implementation = "moetune"
        assert reference.output_error(block(x.hidden[None]), expected) < 2e-5


def test_experts_without_a_gate_and_the_expert_parallel_sentinel():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    config = transformers.NemotronHConfig(
        hidden_size=64, n_routed_experts=4, moe_intermediate_size=32
    )
    config._experts_implementation = "moetune"
    experts, x = NemotronHExperts(config), Layer.random()
    x.w_up = x.w_up[:, :32].contiguous()
    x.ids[::2, 0] = 4
    experts.up_proj.data, experts.down_proj.data = x.w_up, x.w_down
    x.assert_right(experts(x.hidden, x.ids.long(), x.weights), activation="relu2_no_mul")


def gpt_oss():
    sizes = {"num_local_experts": 4, "intermediate_size": 48, "head_dim": 32}
    model = build(transformers.GptOssConfig(**SMALL | sizes | {"initializer_range": 0.6}))
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model


@pytest.mark.parametrize("tokens", [1, 7])
@torch.no_grad()
def test_gpt_oss_gives_eager_logits(tokens):
    model, ids = gpt_oss(), token_ids(tokens)
    eager = model(ids).logits
    model.set_experts_implementation("moetune")
    ours = model(ids).logits
    assert not ours.equal(eager)
    assert reference.output_error(ours, eager) < 1e-4


@torch.no_grad()
def test_gpt_oss_compiles_whole():
    model, x = gpt_oss(), Layer.random(dtype=torch.float32)
    experts, routes = model.model.layers[0].mlp.experts, (x.hidden, x.ids.long(), x.weights)
    expected = experts(*routes)
    model.set_experts_implementation("moetune")
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert reference.output_error(compiled(*routes), expected) < 1e-4


def test_a_model_that_ignores_the_setting_warns_however_it_got_it(tmp_path):
    sizes = {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 32}
    config = transformers.Llama4TextConfig(**SMALL | sizes)
    models, setting = transformers.AutoModelForCausalLM, {"experts_implementation": "moetune"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ignores experts_implementation")
        models.from_config(CONFIGS["qwen3"](), **setting)
        model = build(config)
    model.save_pretrained(tmp_path)
    for give in (
        lambda: models.from_pretrained(tmp_path, **setting),
        lambda: models.from_config(config, **setting),
        lambda: model.set_experts_implementation("moetune"),
    ):
        with pytest.warns(UserWarning, match="Llama4TextExperts ignores"):
            give()


def test_block_compiles_whole():
    model = build(CONFIGS["qwen3"](num_hidden_layers=1))
    block, hidden = model.model.layers[0].mlp, Layer.random(dtype=torch.float32).hidden[None]
    expected = block(hidden)
    model.set_experts_implementation("moetune")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert reference.output_error(compiled(hidden), expected) < 1e-4


def fp8_experts(**options):
    from transformers.integrations import finegrained_fp8, use_experts_implementation

    kind = use_experts_implementation(
        type("FP8Experts", (finegrained_fp8.FP8Experts,), {}),
        experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS,
    )
    config = CONFIGS["qwen3"](hidden_size=128, moe_intermediate_size=128)
    config._experts_implementation = "moetune"
    return kind(config, **{"block_size": (128, 128)} | options).to(PLACE)


def test_block_fp8_checkpoint_layout():
    experts = fp8_experts()
    x = Layer.random(shape=Shape(4, 2, 128, 128))
    for name, weights in (("gate_up_proj", x.w_up), ("down_proj", x.w_down)):
        values, scales = BLOCK_FP8.quantize(weights)
        getattr(experts, name).data.copy_(values)
        getattr(experts, f"{name}_scale_inv").data.copy_(scales)
    with torch.no_grad():
        out = experts(x.hidden, x.ids.long(), x.weights)
    # The reference has unrounded weights, and the interpreter rounds to FP8 less well than a GPU.
    error = reference.output_error(out, reference.fused_experts(*x.args))
    assert error < 0.3


def test_unsupported_layouts_are_refused_by_name():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = transformers.GptOssConfig(hidden_size=64, intermediate_size=32, num_local_experts=4)
    config._experts_implementation = "moetune"
    steeper = GptOssExperts(config)
    steeper.alpha = 2.0
    mish = build(CONFIGS["qwen3"](hidden_act="mish", num_hidden_layers=1))
    mish.set_experts_implementation("moetune")
    x, clamped = Layer.random(), fp8_experts()
    clamped.limit = 7.0
    for experts, message in (
        (steeper, "GptOssExperts.*interleaved.*gate function"),
        (mish.model.layers[0].mlp.experts, "Qwen3MoeExperts.*MishActivation"),
        (fp8_experts(block_size=(64, 64)), r"block size \(64, 64\)"),
        (clamped, "a gate with limit"),
        (fp8_experts(activation_scheme="static"), "static activation scales"),
    ):
        with pytest.raises(InputError, match=message):
            experts(x.hidden, x.ids.long(), x.weights)


def test_a_gate_function_that_replaces_the_usual_one_is_refused():
    model = build(CONFIGS["qwen3"](num_hidden_layers=1))
    model.set_experts_implementation("moetune")
    plain, quantized, subclassed = model.model.layers[0].mlp.experts, fp8_experts(), fp8_experts()
    plain._apply_gate = quantized._apply_gate = lambda gate_up: gate_up.chunk(2, -1)[1]
    type(subclassed)._apply_gate = lambda self, gate_up: gate_up.chunk(2, -1)[1]
    x = Layer.random()
    for experts in (plain, quantized, subclassed):
        with pytest.raises(InputError, match="a gate function of its own"):
            experts(x.hidden, x.ids.long(), x.weights)


def test_a_layout_flag_of_a_later_release_is_refused(monkeypatch):
    model = build(CONFIGS["qwen3"](num_hidden_layers=1))
    monkeypatch.setattr(transformers_experts, "_USUAL_FLAGS", {})
    transformers_experts.register(Mock(), lambda has_twist=False: None)
    model.set_experts_implementation("moetune")
    model.model.layers[0].mlp.experts.has_twist = True
    with pytest.raises(InputError, match="has_twist=True"):
        model(token_ids(3))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["moetune, {moe}", "{moe}, moetune"])
def test_importing_moetune_registers_it_in_either_order(order):
    moe = "transformers.integrations.moe as moe"
    code = f"import {order.format(moe=moe)}; assert 'moetune' in moe.ALL_EXPERTS_FUNCTIONS"
    code += "; import sys; assert 'moetune.kernels' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL)
@torch.no_grad()
def test_real_layer_sizes_give_eager_logits(name):
    model = build(
        CONFIGS[name](**REAL[name], initializer_range=0.02, vocab_size=2048), torch.bfloat16
    )
    ids = token_ids(48)
    # Where two experts nearly tie, rounding may pick either, so every run takes the first's routes.
    routes = {}
    for block in model.model.layers:
        block.mlp.experts.register_forward_pre_hook(
            lambda experts, args: (args[0], *routes.setdefault(experts, args[1:]))
        )
    eager = model(ids).logits
    model.set_experts_implementation("moetune")
    ours = model(ids).logits
    model.set_experts_implementation("eager")
    exact = model.float()(ids).logits
    eager_error = reference.output_error(eager, exact)
    assert not torch.equal(ours, eager)
    assert reference.output_error(ours, exact) < 1.5 * eager_error
    assert reference.output_error(ours, eager.float()) < 2 * eager_error < 0.15
