"""The tuner's inputs, output check and ranking in per-row FP8 and the 4-bit formats."""

from dataclasses import replace

import pytest
import torch

from moetune.ops import get_op
from moetune.spec import Shape
from moetune.spec.devices import find_device
from moetune.targets import get_target
from moetune.tuner.routing import Routing
from moetune.tuner.search.columns import KernelColumns
from moetune.tuner.search.priors import shipped_prior
from moetune.tuner.workers.workload import Workloads
from moetune.weights import CHANNEL_FP8, INT4, MXFP4, NVFP4, TENSOR_FP8
from tests.tuner.fake_gpu import DEVICE

FORMATS = [CHANNEL_FP8, TENSOR_FP8, *INT4, MXFP4, NVFP4]


@pytest.fixture(params=FORMATS, ids=lambda one: one.name)
def shape(request):
    return Shape(4, 2, 512, 256, request.param.name)


@pytest.fixture
def work(shape):
    return Workloads(shape, Routing(), 0, DEVICE, torch.device("cpu"))[64]


def as_an_operand(x, shape):
    """Rounded as the tiled kernels round their activations."""
    if not shape.weights.fp8_activations:
        return x.bfloat16().float()
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def emulate(shape, x):
    out = torch.zeros(x.hidden.shape)
    w_up, w_down = (
        shape.weights.dequantize(*pair)
        for pair in ((x.w_up, x.w_up_scale), (x.w_down, x.w_down_scale))
    )
    if shape.weights.code:
        w_up, w_down = w_up.bfloat16().float(), w_down.bfloat16().float()
    for expert in range(shape.experts):
        tokens, slots = (x.topk_ids == expert).nonzero().T
        gate, up = (as_an_operand(x.hidden[tokens], shape) @ w_up[expert].T).chunk(2, 1)
        rows = as_an_operand(torch.nn.functional.silu(gate) * up, shape) @ w_down[expert].T
        out[tokens] += rows.bfloat16() * x.topk_weights[tokens, slots, None]
    return out.bfloat16()


def test_a_correct_layer_passes_and_a_neighbours_scales_fail(shape, work):
    inputs = work.calls[-1]
    assert work.why_wrong(emulate(shape, inputs)) is None
    for name in ("w_up_scale", "w_down_scale"):
        scales = getattr(inputs, name)
        for axis in range(scales.ndim):
            wrong = scales.float().roll(1, axis).to(scales.dtype)
            assert "a row is off" in work.why_wrong(
                emulate(shape, replace(inputs, **{name: wrong}))
            )


def test_the_binding_runs_the_tuners_inputs(shape, monkeypatch):
    from moetune.kernels import checks
    from moetune.targets.native.binding import bind
    from tests.runtime.layers import PLACE

    monkeypatch.setattr(shape.weights, "token_dtype", "float16")  # the interpreter has no bf16
    shape, device = replace(shape, hidden=128, ffn=128), checks.current_device()
    work = Workloads(shape, Routing(), 0, device, torch.device(PLACE))[2]
    config = get_target("native").default_config(find_device("NVIDIA H200"), shape, 2)
    assert work.why_wrong(bind(shape, work.calls[-1], config)()) is None


def test_the_floor_counts_four_bits_a_weight_and_the_rate_of_the_products():
    h100, floor = find_device("NVIDIA H100 80GB HBM3"), get_op("experts").floor_us
    bf16, int4, fp8 = (Shape(128, 8, 2048, 768, d) for d in ("bf16", "int4_g32", "fp8_channel"))
    assert floor(int4, 1, h100) == pytest.approx(floor(bf16, 1, h100) / 4, rel=0.01)
    assert floor(int4, 2**16, h100) == floor(bf16, 2**16, h100) == 2 * floor(fp8, 2**16, h100)


@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_the_cost_model_times_every_choice_and_puts_the_best_near_the_floor(shape, tokens):
    h100, native = find_device("NVIDIA H100 80GB HBM3"), get_target("native")
    shape, best = Shape(128, 8, 2048, 768, shape.dtype), 0
    for part in ("up", "down"):
        choices = native.search_space(h100, shape, tokens)[part]
        tiles = [native.tile_features.kernels(one, h100, shape)[part] for one in choices]
        times = shipped_prior("native").predict(KernelColumns(tiles), h100, shape, tokens).time_us
        assert (times > 0).all()
        best += times.min()
    assert 0.5 < best / get_op("experts").floor_us(shape, tokens, h100) < 10
