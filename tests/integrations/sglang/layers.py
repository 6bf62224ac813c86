"""Small MoE layers that call SGLang as its models do, and what they should compute."""

from importlib import import_module

import torch
from torch.nn import functional

from tests.integrations.sglang.sources import TRITON_MOE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x) ** 2,
}


class Layer(torch.nn.Module):
    """`blocks` are the FP8 scales' blocks, up and down. `fields` go to SGLang's runner config."""

    def __init__(self, top_k=2, hidden=32, ffn=16, blocks=None, dtype=torch.float16, **fields):
        super().__init__()
        runner = import_module("sglang.srt.layers.moe.moe_runner.base")
        self.moe_runner_config = runner.MoeRunnerConfig(
            **{"num_experts": 4, "num_local_experts": 4} | fields
        )
        self.top_k, self.dtype, self.arguments = top_k, dtype, {}
        self._random = torch.Generator().manual_seed(0)
        self._fused_moe = import_module(f"{TRITON_MOE}.fused_moe")
        rows = ffn * (2 if self.moe_runner_config.is_gated else 1)
        up_block, down_block = blocks or (None, None)
        self.w13_weight, up_scale = self._matrices(rows, hidden, up_block)
        self.w2_weight, down_scale = self._matrices(hidden, ffn, down_block)
        if blocks:
            self.arguments = {"use_fp8_w8a8": True, "w1_scale": up_scale, "w2_scale": down_scale}
            self.arguments["block_shape"] = up_block
            self.arguments["w2_block_shape"] = None if down_block == up_block else down_block

    def _normal(self, *size):
        return torch.randn(size, generator=self._random).to(DEVICE)

    def _matrices(self, rows, columns, block):
        experts = self.moe_runner_config.num_local_experts
        values, scales = self._normal(experts, rows, columns), None
        if block is None:
            values = (values / columns**0.5).to(self.dtype)
        else:
            values = values.to(torch.float8_e4m3fn)
            # Unequal, so that reading the wrong block's scale shows.
            grid = self._normal(experts, -(-rows // block[0]), -(-columns // block[1]))
            scales = grid.clamp(-1.5, 1.5).exp2() / columns**0.5
        return torch.nn.Parameter(values, requires_grad=False), scales

    def batch(self, tokens=5, size=1.0):
        """Tokens, router weights and local ids, with -1 for the experts of other ranks."""
        config = self.moe_runner_config
        hidden = (self._normal(tokens, self.w2_weight.shape[1]) * size).to(self.dtype)
        weights, ids = self._normal(tokens, config.num_experts).sigmoid().topk(self.top_k)
        return hidden, weights, ids.masked_fill(ids >= config.num_local_experts, -1).int()

    def forward(self, batch):
        hidden, weights, ids = batch
        routing, config = (weights, ids, None), self.moe_runner_config
        return self._fused_moe.fused_experts(
            hidden, self.w13_weight, self.w2_weight, routing, config, **self.arguments
        )

    def expected(self, batch):
        """In fp32, one route at a time."""
        hidden, weights, ids = batch
        config, blocks = self.moe_runner_config, self.arguments.get("block_shape")
        up = _dequantized(self.w13_weight, self.arguments.get("w1_scale"), blocks)
        down_blocks = self.arguments.get("w2_block_shape") or blocks
        down = _dequantized(self.w2_weight, self.arguments.get("w2_scale"), down_blocks)
        result = torch.zeros_like(hidden, dtype=torch.float32)
        for token, route in (ids >= 0).nonzero().tolist():
            expert, weight = ids[token, route], weights[token, route]
            before, after = (weight, 1) if config.apply_router_weight_on_input else (1, weight)
            inner = self._activated(before * (up[expert] @ hidden[token].float()))
            result[token] += after * (down[expert] @ inner)
        return result * (config.routed_scaling_factor or 1)

    def _activated(self, values):
        config = self.moe_runner_config
        function = _FUNCTIONS[config.activation]
        if not config.is_gated:
            return function(values)
        gate, up = values.chunk(2)
        if limit := config.swiglu_limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return function(gate) * up


def _dequantized(values, scales, block):
    if scales is None:
        return values.float()
    rows, columns = (torch.arange(size, device=DEVICE) for size in values.shape[1:])
    return values.float() * scales[:, rows // block[0]][:, :, columns // block[1]]


def error(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def copy_of(batch):
    return tuple(tensor.clone() for tensor in batch)
