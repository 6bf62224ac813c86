"""A small Qwen3-MoE from transformers learns through moetune as it does in eager."""

import copy

import pytest
import torch
from torch.nn.utils import parametrize

from tests.integrations.test_transformers import CONFIGS, build, token_ids, transformers
from tests.kernels.cases import DEVICE, GPU
from tests.training.gradients import assert_gradient

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 3}
SMALL = {"hidden_size": 256, "moe_intermediate_size": 256, "initializer_range": 0.02}


class LowRank(torch.nn.Module):
    """W + BA, which is what PEFT's `target_parameters` hands the layer."""

    def __init__(self, weight):
        super().__init__()
        self.a = torch.nn.Parameter(torch.randn_like(weight[..., :4, :]) / 4)
        self.b = torch.nn.Parameter(torch.zeros_like(weight[..., :4]))

    def forward(self, weight):
        return weight + self.b @ self.a


def with_lora(model, on_experts):
    model.requires_grad_(False)
    for block in model.model.layers:
        places = [(block.self_attn.q_proj, "weight"), (block.self_attn.v_proj, "weight")]
        places += [(block.mlp.experts, name) for name in ("gate_up_proj", "down_proj")] * on_experts
        for module, name in places:
            parametrize.register_parametrization(module, name, LowRank(getattr(module, name)))
    return model


def with_peft(model):
    peft = pytest.importorskip("peft")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=experts)
    return peft.get_peft_model(model, config)


ADAPTATIONS = {
    "full": lambda model: model,
    "lora-attention": lambda model: with_lora(model, False),
    "lora-experts": lambda model: with_lora(model, True),
    "peft": with_peft,
}


def losses(implementation, adaptation, sizes, ids, steps, rate, autocast=None, checkpoints=False):
    model = build(CONFIGS["qwen3"](**sizes, norm_topk_prob=True, use_cache=False)).train()
    model.set_experts_implementation(implementation)
    if checkpoints:
        model.gradient_checkpointing_enable()
    model = ADAPTATIONS[adaptation](model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate, eps=1e-4)
    found = []
    for _ in range(steps):
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize(
    ("adaptation", "options"),
    [
        ("full", {}),
        ("lora-attention", {}),
        pytest.param("lora-experts", {}, marks=pytest.mark.slow),
        pytest.param("peft", {}, marks=pytest.mark.slow),
        pytest.param(
            "full", {"autocast": torch.float16, "checkpoints": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_tiny_model_follows_eagers_losses(adaptation, options):
    args = adaptation, TINY, token_ids(6), 3, 1e-2
    ours, eager = (losses(name, *args, **options) for name in ("moetune", "eager"))
    assert eager[-1] < 0.99 * eager[0]
    assert ours == pytest.approx(eager, rel=1e-2 if options else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("adaptation", ADAPTATIONS)
def test_fifty_steps_in_bf16_follow_eagers_losses(adaptation):
    args = (
        adaptation,
        SMALL,
        token_ids(1024).view(8, -1),
        50,
        3e-4 if adaptation == "full" else 2e-3,
    )
    ours, eager = (losses(name, *args, torch.bfloat16) for name in ("moetune", "eager"))
    assert eager[-1] < 0.95 * eager[0]
    assert ours == pytest.approx(eager, abs=0.02 * eager[0])


def test_gpt_oss_gets_eagers_gradients():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = transformers.GptOssConfig(hidden_size=32, intermediate_size=16, num_local_experts=3)
    config._experts_implementation = "eager"
    eager = GptOssExperts(config).to(DEVICE)
    for parameter in eager.parameters():
        torch.nn.init.normal_(parameter, std=0.8)
    ours = copy.deepcopy(eager)
    ours.config._experts_implementation = "moetune"
    hidden, (weights, ids) = (
        torch.randn(5, 32, device=DEVICE),
        torch.rand(5, 3, device=DEVICE).topk(2),
    )
    for experts in (eager, ours):
        experts(hidden, ids, weights).square().sum().backward()
    for one, other in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_gradient(one.grad, other.grad, torch.float16)


@pytest.mark.slow
def test_fsdp2_gathers_the_weights_again_for_the_backward_pass():
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    eager, ours = (build(CONFIGS["qwen3"](**TINY, use_cache=False)).train() for _ in range(2))
    ours.set_experts_implementation("moetune")
    backend = "nccl" if GPU else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh(DEVICE, (1,))
        for module in (ours.model.layers[0].mlp.experts, ours):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        for model in (eager, ours):
            model(token_ids(6), labels=token_ids(6)).loss.backward()
        for one, other in zip(ours.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(one.grad.to_local(), other.grad, atol=1e-4, rtol=1e-3)
    finally:
        distributed.destroy_process_group()
