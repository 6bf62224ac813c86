"""What serving engines ask of the layer: a clamp, a scale, their own output, and narrow blocks."""

from dataclasses import replace

import pytest
import torch

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.layer import fused_experts
from moetune.ops import get_op, reference
from moetune.spec import Shape
from moetune.targets import get_target
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workloads
from moetune.weights import BLOCK_FP8
from tests.kernels.cases import DEVICE, GPU, HALF, HOPPER, assert_close, layer_inputs

DIRECT = GemmConfig(1, 64, 128, 1, 4)
TILED = GemmConfig(16, 128, 64, 3, 4, tma=1, swap=1)
WIDE = GemmConfig(160, 256, 64, 4, 8, tma=1, persistent=1, specialized=1)
ON_HOPPER = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")


def layer(up, down, **sched):
    return LayerConfig(SchedConfig(64, 128, **sched), up, down).flat()


CONFIGS = [
    pytest.param(layer(DIRECT, DIRECT), id="direct"),
    pytest.param(layer(TILED, TILED, inline=1), id="inline"),
    pytest.param(layer(replace(TILED, splits=2), replace(TILED, splits=2)), id="split"),
    pytest.param(layer(TILED, replace(TILED, scatter=1)), id="scatter"),
    pytest.param(layer(WIDE, replace(WIDE, overlap=1), pin=1), id="hopper", marks=ON_HOPPER),
    pytest.param(layer(WIDE, replace(WIDE, scatter=1)), id="hopper-scatter", marks=ON_HOPPER),
]


def clamped_layer(hidden, w_up, w_down, weights, ids, limit):
    """Token by token, in fp64."""
    gate, up = torch.einsum("th,tknh->tkn", hidden.double(), w_up.double()[ids]).chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    rows = torch.einsum("tkf,tkhf->tkh", gate * gate.sigmoid() * up, w_down.double()[ids])
    return (rows * weights[..., None]).sum(1).float()


@pytest.mark.parametrize("config", CONFIGS)
def test_a_clamped_and_scaled_layer_may_overwrite_its_input(config):
    inputs = layer_inputs(5, 3, 2, 128, 64)
    expected = 2.5 * clamped_layer(*inputs, limit=0.5)
    assert reference.output_error(2.5 * reference.fused_experts(*inputs), expected) > 0.3
    assert_close(reference.fused_experts(*inputs, limit=0.5, scale=2.5), expected)
    out = fused_experts(*inputs, config, limit=0.5, scale=2.5, out=inputs[0])
    assert out is inputs[0]
    assert_close(out, expected)


@pytest.mark.parametrize("config", CONFIGS)
def test_every_row_of_out_is_written(config):
    inputs = layer_inputs(3, 3, 2, 128, 64)
    inputs[4][1] = -1
    out = torch.full_like(inputs[0], torch.nan)
    fused_experts(*inputs, config, out=out)
    assert_close(out, reference.fused_experts(*inputs))
    assert not out[1].any()


@pytest.mark.gpu
@ON_HOPPER
def test_the_hopper_fp8_kernel_clamps_and_writes_in_place():
    hidden, w_up, w_down, *routing = layer_inputs(2048, 8, 4, 1024, 256)
    (w_up, up_scale), (w_down, down_scale) = map(BLOCK_FP8.quantize, (w_up, w_down))
    options = {"w_up_scale": up_scale, "w_down_scale": down_scale, "limit": 0.5, "scale": 2.5}
    expected = reference.fused_experts(hidden, w_up, w_down, *routing, **options)
    config = layer(SPECIALIZED_FP8, SPECIALIZED_FP8, quantize=1)
    fused_experts(hidden, w_up, w_down, *routing, config, **options, out=hidden)
    assert reference.output_error(hidden, expected) < BLOCK_FP8.tolerance


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 0.0}, "limit must be above 0"),
        ({"limit": float("nan")}, "limit must be above 0"),
        ({"limit": "7"}, "limit must be a number"),
        ({"scale": None}, "scale must be a number"),
        ({"out": torch.empty(2, 64, dtype=HALF, device=DEVICE)}, "out must have shape"),
        ({"out": torch.empty(3, 128, dtype=HALF, device=DEVICE)[:, :64]}, "contiguous"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(InputError, match=words):
        fused_experts(*layer_inputs(3, 3, 2, 64, 64), layer(TILED, TILED), **options)


def test_an_ungated_layer_refuses_a_limit():
    inputs = layer_inputs(3, 3, 2, 64, 64, gated=False)
    with pytest.raises(InputError, match="no gate"):
        fused_experts(*inputs, layer(TILED, TILED), activation="silu_no_mul", limit=7.0)


NARROW = Shape(3, 2, 128, 192, "fp8_block64")


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(layer(DIRECT, DIRECT), id="direct"),
        pytest.param(layer(TILED, TILED, quantize=1), id="fused"),
        pytest.param(layer(replace(TILED, splits=2), replace(TILED, block_n=32)), id="separate"),
    ],
)
def test_blocks_of_64(config):
    x = Workloads(NARROW, Routing(), 0, checks.INTERPRETER, torch.device(DEVICE))[3].calls[-1]
    x = replace(x, hidden=x.hidden.to(HALF))
    assert x.w_down_scale.shape == (3, 2, 3)
    scales = {"w_up_scale": x.w_up_scale, "w_down_scale": x.w_down_scale}
    out = fused_experts(x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids, config, **scales)
    # The interpreter rounds to FP8 less well than a GPU.
    limit = 0.1 if GPU else 0.25
    assert reference.output_error(out, get_op(NARROW.op).reference(NARROW, x)) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_blocks_of_64_under_the_default_rule(tokens):
    shape, device = Shape(16, 8, 1024, 192, "fp8_block64"), checks.current_device()
    work = Workloads(shape, Routing(), 0, device, torch.device(DEVICE))[tokens]
    x, config = work.calls[-1], get_target("native").default_config(device, shape, tokens)
    scales = {"w_up_scale": x.w_up_scale, "w_down_scale": x.w_down_scale}
    out = fused_experts(x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids, config, **scales)
    assert reference.output_error(out, work.expected) < shape.weights.tolerance
