"""Quantised, biased and clamped layers beneath SGLang's real `fused_experts`."""

from importlib import import_module
from types import SimpleNamespace as Namespace

import pytest
import torch
from torch.nn import Parameter, functional

from moetune.errors import MoetuneError
from tests.integrations.sglang.layers import DEVICE, Layer, copy_of, error
from tests.integrations.sglang.sources import ON_POLICY, TRITON_MOE, needs_sources

pytestmark = [needs_sources, pytest.mark.usefixtures("server")]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 2.0, "routed_scaling_factor": 1.5}


def draw_scales(*size):
    return (3 * torch.rand(size) - 1.5).exp2() / 8


def dense(*size):
    values = (torch.randn(size) / 8).half()
    return values, None, values.float()


def fp8(*size, per_channel):
    values = torch.randn(size).to(torch.float8_e4m3fn)
    scales = draw_scales(*size[:2], 1) if per_channel else draw_scales(size[0])
    return values, scales, values.float() * scales.view(size[0], -1, 1)


def four_bit(*size, integers):
    codes, scales = torch.randint(16, size), draw_scales(*size[:2], size[2] // 32) / 4
    stored = scales.half() if integers else (scales.log2().round() + 127).byte()
    factors = stored.float() if integers else (stored.float() - 127).exp2()
    exact = (codes - 8 if integers else E2M1[codes]) * factors.repeat_interleave(32, 2)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), stored, exact


FORMATS = {
    "dense": (dense, {}, {}),
    "channel": (fp8, {"per_channel": True}, {"use_fp8_w8a8": True, "per_channel_quant": True}),
    "tensor": (fp8, {"per_channel": False}, {"use_fp8_w8a8": True}),
    "int4": (four_bit, {"integers": True}, {"use_int4_w4a16": True, "block_shape": [0, 32]}),
    "mxfp4": (four_bit, {"integers": False}, {}),
}


class StoredLayer(Layer):
    def __init__(self, stored_as, biased=False, **fields):
        super().__init__(hidden=64, ffn=32, **fields)
        self.moe_runner_config.top_k, self.moe_runner_config.params_dtype = 2, torch.float16
        torch.manual_seed(0)
        draw, options, flags = FORMATS[stored_as]
        self.arguments, self._exact = dict(flags), []
        for number, name, size in ((1, "w13", (4, 64, 64)), (2, "w2", (4, 64, 32))):
            values, scales, exact = draw(*size, **options)
            bias = torch.randn(size[:2]).half() * biased
            self._exact.append((exact.to(DEVICE), bias.float().to(DEVICE)))
            tensors = {"": values, "_scale": scales, "_bias": bias if biased else None}
            for suffix, tensor in tensors.items():
                parameter = None if tensor is None else Parameter(tensor.to(DEVICE), False)
                setattr(self, f"{name}_weight{suffix}", parameter)
            self.arguments[f"w{number}_scale"] = getattr(self, f"{name}_weight_scale")
            self.arguments[f"b{number}"] = getattr(self, f"{name}_weight_bias")

    def expected(self, batch):
        hidden, weights, ids = batch
        (w_up, up_bias), (w_down, down_bias) = self._exact
        inner = self._activated(
            torch.einsum("tknh,th->tkn", w_up[ids], hidden.float()) + up_bias[ids]
        )
        results = torch.einsum("tkhf,tkf->tkh", w_down[ids], inner) + down_bias[ids]
        factor = self.moe_runner_config.routed_scaling_factor or 1
        return factor * (weights[..., None] * results).sum(1)

    def _activated(self, x):
        config = self.moe_runner_config
        limit, alpha = config.gemm1_clamp_limit or torch.inf, config.gemm1_alpha
        alternate = alpha and config.gate_up_interleaved
        gate, up = (x[..., 0::2], x[..., 1::2]) if alternate else x.chunk(2, -1)
        up = up.clamp(-limit, limit)
        if alpha is None:
            return functional.silu(gate).clamp(max=limit) * up
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up + 1)


# These also run on SGLang's own kernel without CUDA.
CASES = {
    "biases": ("dense", {"biased": True}),
    "gpt-oss": ("dense", GPT_OSS | {"biased": True}),
    "gpt-oss's gate on halves": ("dense", GPT_OSS | {"gate_up_interleaved": False}),
    "step": ("dense", {"gemm1_clamp_limit": 0.5}),
    "int4": ("int4", {}),
}
FP8 = {"channel": ("channel", {"biased": True}), "tensor": ("tensor", {})}


@pytest.mark.parametrize("case", CASES | FP8)
def test_our_kernels_compute_the_layer(start_sglang, case):
    their_gemm = start_sglang("kernels")
    stored_as, fields = (CASES | FP8)[case]
    layer = StoredLayer(stored_as, **fields)
    batch = layer.batch(3)
    assert error(layer(copy_of(batch)), layer.expected(batch)) < (0.2 if case in FP8 else 0.003)
    assert their_gemm.call_count == 0


@pytest.mark.parametrize("case", CASES)
def test_the_reference_is_what_sglangs_own_kernel_computes(start_sglang, case):
    their_gemm = start_sglang("")
    layer = StoredLayer(CASES[case][0], **CASES[case][1])
    batch = layer.batch(3)
    with torch.compiler.set_stance("force_eager"):  # SGLang compiles its clamped gates
        assert error(layer(copy_of(batch)), layer.expected(batch)) < 0.003
    assert their_gemm.call_count == 2


def loaded_by_mxfp4_method(layer, monkeypatch):
    """SGLang's real method, with a runner that calls `fused_experts` as its Triton runner does."""
    module, config = import_module("sglang.srt.layers.quantization.mxfp4"), layer.moe_runner_config

    def run(batch, info):
        return import_module(f"{TRITON_MOE}.fused_moe").fused_experts(
            batch[0], info.w13_weight, info.w2_weight, (*batch[1:], None), config, info.b13,
            info.b2, w1_scale=info.w13_scale, w2_scale=info.w2_scale,
        )  # fmt: skip

    class Mxfp4MoEMethod(module.Mxfp4MoEMethod):
        """With none of the other backends' flags set."""

        is_sail_deepgemm_moe_runner_backend_enabled = staticmethod(bool)
        use_deep_gemm_w4a8 = False

        def __init__(self):
            self.moe_runner_config = config
            backend = Namespace(is_triton=lambda: True)
            self.runner = Namespace(runner_backend=backend, fused_func=run, run=run)

        def __getattr__(self, name):
            return None

    monkeypatch.setattr(module, "_dequant_mxfp4_to_bf16", module._dequant_mxfp4_to_bf16_torch)
    method = Mxfp4MoEMethod()
    method.process_weights_after_loading(layer)
    return method


@pytest.mark.parametrize("fields", [GPT_OSS, {}], ids=["gpt-oss", "plain"])
def test_mxfp4_stays_packed_in_its_own_memory(start_sglang, monkeypatch, server, fields):
    their_gemm = start_sglang("kernels")
    layer = StoredLayer("mxfp4", biased=True, **fields)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    method, batch = loaded_by_mxfp4_method(layer, monkeypatch), layer.batch(3)
    assert (
        error(method.apply(layer=layer, dispatch_output=copy_of(batch)), layer.expected(batch))
        < 0.003
    )
    assert their_gemm.call_count == 0
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    assert hasattr(layer, "_derived_weight_cache_error") == bool(fields)
    server.deterministic = ON_POLICY
    with pytest.raises(MoetuneError, match="now cannot run it: --rl-on-policy-target"):
        method.apply(layer, batch)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [({"activation": "situ"}, {}), ({}, {"enable_lora": True}), ({}, {"deterministic": ON_POLICY})],
)
def test_sglang_widens_the_mxfp4_that_we_would_not_run(
    start_sglang, monkeypatch, server, fields, settings
):
    start_sglang("kernels")
    vars(server).update(settings)
    layer = StoredLayer("mxfp4", **fields)
    loaded_by_mxfp4_method(layer, monkeypatch)
    assert torch.equal(layer.w13_weight.float(), layer._exact[0][0])
