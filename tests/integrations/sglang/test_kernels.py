"""MOETUNE_PLUGIN=kernels beneath SGLang's real `fused_experts`, in Triton's interpreter."""

import logging
from importlib import import_module
from types import SimpleNamespace as Namespace
from unittest.mock import Mock

import pytest
import torch

from moetune.runtime import active, operators, prepare
from tests.integrations.sglang.layers import DEVICE, Layer, copy_of, error
from tests.integrations.sglang.sources import ON_POLICY, TRITON_MOE, ModelRunner, needs_sources
from tests.kernels.cases import layer_config

pytestmark = [needs_sources, pytest.mark.usefixtures("server")]

BLOCKS_128 = {"hidden": 128, "ffn": 128, "blocks": ([128, 128], [128, 128])}
CUT_BY_TP = {"hidden": 256, "ffn": 64, "blocks": ([64, 128], [128, 64])}
ON_INPUT = {"apply_router_weight_on_input": True, "top_k": 1}
# The interpreter rounds to FP8 less well than a GPU does. A wrong block's scale is far worse.
FP8_TOLERANCE = 0.15
# These also run on SGLang's own kernel without CUDA.
DENSE = {
    "plain": {},
    "a new tensor": {"inplace": False},
    "routed scale": {"routed_scaling_factor": 2.5, "top_k": 3},
    "routed scale at top-1": {"routed_scaling_factor": 2.5, "top_k": 1},
    "one of two ranks": {"num_experts": 8, "top_k": 3},
    "a fused shared expert": {"num_experts": 5, "num_local_experts": 5, "top_k": 3},
    "weights on the input": ON_INPUT | {"routed_scaling_factor": 2.0},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "ungated silu": {"is_gated": False},
    "ungated gelu": {"is_gated": False, "activation": "gelu"},
    "ungated relu2": {"is_gated": False, "activation": "relu2"},
}
OTHERS = {
    "weights on a kept input": ON_INPUT | {"inplace": False},
    "clamped": {"swiglu_limit": 0.5},
    "fp8": BLOCKS_128,
    "fp8 cut by TP": CUT_BY_TP,
    "fp8 in blocks of 64": {"hidden": 128, "ffn": 64, "blocks": ([64, 64], [64, 64])},
}


class Model(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, skipped=()):
        return [layer(layer.batch(1)) for layer in self.layers if layer not in skipped]


@pytest.fixture
def sglangs_layer(start_sglang, monkeypatch):
    """The plug-in is on, and SGLang's own layer is a mock, so that it takes any arguments."""
    start_sglang("kernels")
    fused_moe, layer = import_module(f"{TRITON_MOE}.fused_moe"), Mock()
    layer.side_effect = lambda hidden, *_, **__: torch.full_like(hidden, 7)
    monkeypatch.setattr(fused_moe, "_prepare_fused_moe_run", lambda *_, **__: [None] * 7)
    monkeypatch.setattr(fused_moe, "_fused_moe_kernel_sequence", layer)
    return layer


@pytest.fixture
def log_line(caplog):
    """Runs a model as the scheduler does, and gives the one line that was logged."""

    def run(model, skipped=()):
        with caplog.at_level(logging.INFO, "sglang.moetune"):
            ModelRunner(model).forward(skipped)
        [line] = caplog.messages
        return line

    return run


@pytest.mark.parametrize("case", DENSE | OTHERS)
def test_our_kernels_compute_the_layer_where_sglang_wants_it(start_sglang, server, case):
    their_gemm = start_sglang("kernels")
    layer = Layer(**(DENSE | OTHERS)[case])
    batch = layer.batch()
    given = copy_of(batch)
    result = layer(given)
    assert error(result, layer.expected(batch)) < (FP8_TOLERANCE if layer.arguments else 0.003)
    assert their_gemm.call_count == 0
    assert all(map(torch.equal, given[1:], batch[1:]))
    if layer.moe_runner_config.inplace:
        assert result is given[0]
        assert not server.symmetric_allocations
    else:
        assert torch.equal(given[0], batch[0])
        assert server.symmetric_allocations == [("the TP group", False)]


@pytest.mark.parametrize("case", DENSE)
def test_the_reference_is_what_sglangs_own_kernel_computes(start_sglang, case):
    their_gemm = start_sglang("")
    layer = Layer(**DENSE[case])
    batch = layer.batch()
    assert error(layer(copy_of(batch)), layer.expected(batch)) < 0.003
    assert their_gemm.call_count == 2


@pytest.mark.parametrize("case", ["plain", "weights on the input"])
def test_padding_rows_give_zeros_whatever_they_hold(start_sglang, case):
    start_sglang("kernels")
    layer = Layer(**DENSE[case])
    hidden, weights, ids = batch = layer.batch()
    hidden[-2:], weights[-2:], ids[-2:] = torch.nan, torch.nan, -1
    assert error(layer(copy_of(batch)), layer.expected(batch)) < 0.003


def test_an_idle_ranks_empty_batch_may_come_first(start_sglang):
    their_gemm = start_sglang("kernels")
    layer = Layer()
    assert layer(layer.batch(0)).shape == (0, 32)
    assert their_gemm.call_count == 0


def test_scales_that_sglang_changes_in_place_are_followed(start_sglang):
    start_sglang("kernels")
    layer = Layer(**CUT_BY_TP, top_k=1)
    batch = layer.batch(1)
    before = layer(copy_of(batch))
    layer.arguments["w2_scale"].mul_(2)
    assert error(layer(copy_of(batch)), 2 * before) < 0.001


@pytest.mark.parametrize("inplace", [True, False])
def test_torch_compile_traces_the_model_whole_and_still_runs_our_kernels(start_sglang, inplace):
    their_gemm = start_sglang("kernels")
    layer = Layer(inplace=inplace)
    batch = layer.batch()
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(copy_of(batch))
    assert error(result, layer.expected(batch)) < 0.003
    assert their_gemm.call_count == 0


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 16),
        ({"attention_replicas": 2}, 32),
        ({"chunk": 0}, 24),
        ({"chunk": 0, "context_len": 8}, 20),
        ({"draft_tokens": 5}, 20),
        ({"max_running_requests": None}, 4096),
    ],
)
def test_a_layer_is_warmed_once_up_to_the_servers_limit(
    start_sglang, server, monkeypatch, settings, limit
):
    vars(server).update(settings, moe_ep_size=2)
    warm_up, run = Mock(wraps=prepare.warm_up_like), Mock(side_effect=lambda *_, out, **__: out)
    monkeypatch.setattr(prepare, "warm_up_like", warm_up)
    monkeypatch.setattr(operators, "run_layer", run)
    start_sglang("kernels")
    layer = Layer(num_experts=8)
    layer(layer.batch(1))
    layer(layer.batch(3))
    warm_up.assert_called_once()
    assert warm_up.call_args.args[0] == range(1, limit + 1)
    assert warm_up.call_args.kwargs["ep_size"] == run.call_args.kwargs["ep_size"] == 2


TENSOR = torch.zeros(4, 32, device=DEVICE)


@pytest.mark.parametrize(
    ("fields", "arguments", "reason"),
    [
        ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, {}, "silu gemm1_alpha=1.7 gemm1_limit=7"),
        ({"gemm1_clamp_limit": 7.0, "swiglu_limit": 10.0}, {}, "gemm1_limit=7.0 swiglu_limit=10"),
        ({"gemm1_clamp_limit": 7.0, "is_gated": False, "activation": "relu2"}, {}, "gemm1_limit"),
        (BLOCKS_128 | {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, {}, "interleaved"),
        ({"activation": "gelu", "swiglu_limit": 10.0}, {}, "gated gelu swiglu_limit=10"),
        ({"is_gated": False, "swiglu_limit": 10.0}, {}, "ungated silu swiglu_limit=10"),
        ({"activation": "silu_rounded"}, {}, "gated silu_rounded"),
        ({"activation": "situ"}, {}, "gated situ"),
        ({"activation": "relu2"}, {}, "gated relu2"),
        ({"no_combine": True, "inplace": False}, {}, "sums the experts' results itself"),
        ({"apply_router_weight_on_input": True}, {}, "top-k is above 1"),
        ({"dtype": torch.float32}, {}, "its format is float32"),
        (ON_INPUT, {"b1": TENSOR}, "and to its biases"),
        ({}, {"w2_zp": TENSOR}, "zero points"),
        ({}, {"fuse_swiglu_interleaved": True}, "interleaved"),
        ({}, {"use_int8_w8a16": True}, "int8_w8a16"),
        ({}, {"use_int8_w8a8": True}, "int8_w8a8"),
        (BLOCKS_128, {"a1_q": TENSOR, "a1_scale": TENSOR}, "quantised already"),
        (BLOCKS_128, {"a2_scale": TENSOR}, "fixed scales"),
        (BLOCKS_128, {"block_shape": None}, "fp8_w8a8 scaled per tensor"),
        (BLOCKS_128, {"block_shape": None, "per_channel_quant": True}, "must have shape"),
        (BLOCKS_128 | {"blocks": ([32, 128], [128, 32])}, {}, "[32, 128] and [128, 32]"),
        (BLOCKS_128 | {"ffn": 192}, {}, "sizes that 128 divides"),
    ],
)
def test_what_we_cannot_run_exactly_stays_with_sglang(
    sglangs_layer, log_line, fields, arguments, reason
):
    layer = Layer(**fields)
    layer.arguments |= arguments
    line = log_line(Model(layer))
    assert "0 of 1 MoE layers" in line
    assert reason in line
    sglangs_layer.assert_called_once()
    assert all(sglangs_layer.call_args.kwargs[name] is arguments[name] for name in arguments)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"deterministic": ON_POLICY}, "--rl-on-policy-target"),
        ({"aiter": True}, "AITER"),
    ],
)
def test_some_settings_of_the_server_keep_its_kernel(
    sglangs_layer, log_line, server, settings, reason
):
    vars(server).update(settings)
    assert reason in log_line(Model(Layer(routed_scaling_factor=2.0)))
    sglangs_layer.assert_called_once()


@pytest.mark.parametrize("switch", ["the flag", "the mode", None])
def test_deterministic_inference_gets_the_batch_invariant_layer(
    start_sglang, server, monkeypatch, switch
):
    their_gemm = start_sglang("kernels")
    server.deterministic.enable_deterministic_inference = switch == "the flag"
    server.batch_invariant = switch == "the mode"
    configs = {1: layer_config("direct"), 5: layer_config("split", down="pointer")}
    monkeypatch.setattr(active.Active, "config_for", lambda _, w, routes, *__: configs[routes[0]])
    layer = Layer()
    batch = layer.batch(5)
    together = layer(copy_of(batch))
    alone = [layer(copy_of(part[token : token + 1] for part in batch)) for token in range(5)]
    assert error(together, layer.expected(batch)) < 0.003
    assert torch.equal(torch.cat(alone), together) == (switch is not None)
    assert their_gemm.call_count == 0


def test_a_deferred_sum_and_a_fixed_config_stay_with_sglang(sglangs_layer):
    layer, moe = Layer(), import_module(TRITON_MOE)
    hidden, *routing = batch = layer.batch()
    weights = layer.w13_weight, layer.w2_weight
    assert moe.fused_moe.fused_experts_impl(hidden, *weights, *routing, defer_sum=True).eq(7).all()
    with moe.override_config({"BLOCK_SIZE_M": 16}):
        layer(batch)
    with moe.override_config_lookup(100, 2):
        layer(batch)
    assert sglangs_layer.call_count == 3


def test_one_line_accounts_for_every_layer(sglangs_layer, log_line, caplog):
    elsewhere, with_lora = Layer(), Layer()
    elsewhere.runner_backend = Namespace(value="deep_gemm")
    model = Model(Layer(), Layer(), Layer(activation="situ"), elsewhere, with_lora)
    assert log_line(model, skipped=(elsewhere, with_lora)) == (
        "moetune: 2 of 5 MoE layers use our kernels; took layers.[0-1] (fp16); "
        "left to the engine layers.[2] (its activation is gated situ); "
        "left to the engine layers.[3] (SGLang runs it with deep_gemm); "
        "left to the engine layers.[4] (it bypasses SGLang's fused Triton function, as under "
        "LoRA or an all-to-all)"
    )
    ModelRunner(model).forward(model.layers)
    assert len(caplog.messages) == 1
