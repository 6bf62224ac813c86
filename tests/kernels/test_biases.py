"""Biases, the clamped activations, and gate and up rows that alternate, in the 16-bit layer."""

import pytest
import torch
from torch.nn.functional import silu

from moetune.kernels.projection import Extras
from moetune.ops import reference
from tests.kernels.cases import DTYPE_NAMES, GEMMS, HALF, layer_config, layer_inputs, named, randn
from tests.kernels.quantized import QuantizedLayer

DTYPE = DTYPE_NAMES[HALF]
GATES = {
    ("swiglu_oai", None): lambda a, b: (
        a.clamp(max=7) * (1.702 * a.clamp(max=7)).sigmoid() * (b.clamp(-7, 7) + 1)
    ),
    ("swiglu_oai", 2.0): lambda a, b: (
        a.clamp(max=2) * (1.702 * a.clamp(max=2)).sigmoid() * (b.clamp(-2, 2) + 1)
    ),
    ("swiglu_step", None): lambda a, b: silu(a).clamp(max=7) * b.clamp(-7, 7),
    ("swiglu_step", 1.0): lambda a, b: silu(a).clamp(max=1) * b.clamp(-1, 1),
    ("silu", 1.0): lambda a, b: silu(a.clamp(max=1)) * b.clamp(-1, 1),
}


@pytest.mark.parametrize(("activation", "limit"), GATES)
def test_the_reference_is_the_textbook_layer(activation, limit):
    hidden, w_up, w_down, weights, ids = inputs = layer_inputs(5, 4, 2, 8, 6, torch.float32)
    hidden *= 8
    up_bias, down_bias = randn(4, 12, dtype=torch.float32), randn(4, 8, dtype=torch.float32)
    gate, up = (torch.einsum("th,tkfh->tkf", hidden, w_up[ids]) + up_bias[ids]).chunk(2, -1)
    rows = torch.einsum("tkf,tkhf->tkh", GATES[activation, limit](gate, up), w_down[ids])
    expected = torch.einsum("tkh,tk->th", rows + down_bias[ids], weights)
    options = {"activation": activation, "limit": limit, "up_bias": up_bias, "down_bias": down_bias}
    torch.testing.assert_close(reference.fused_experts(*inputs, **options), expected)


@pytest.mark.parametrize(("activation", "limit"), GATES)
@pytest.mark.parametrize("name", named("tma-swap", "specialized", "direct", "split"))
def test_clamped_activations(activation, limit, name):
    layer = QuantizedLayer(DTYPE, 4, 3, 2, 64, 64)
    layer.hidden *= 4
    layer.check(layer_config(name), activation=activation, limit=limit)


@pytest.mark.parametrize("name", [*GEMMS, "direct"])
@pytest.mark.parametrize("rows", ["gate first", "interleaved", "interleaved and transposed"])
def test_biases_under_every_config(name, rows):
    """A config of the Hopper kernel, which has neither, runs on the portable one."""
    layer = QuantizedLayer(DTYPE, 3, 2, 2, 96, 72, biased=True)
    if rows == "gate first":
        layer.check(layer_config(name))
        return
    up = layer.up
    up.values, bias = (torch.stack(x.chunk(2, 1), 2).flatten(1, 2) for x in (up.values, up.bias))
    if "transposed" in rows:
        up.values = up.values.mT.contiguous().mT
    layer.assert_right(layer.run(layer_config(name), up_extras=Extras(bias=bias, interleaved=True)))
