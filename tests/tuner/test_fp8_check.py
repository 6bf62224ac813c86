"""The output check, against a torch emulation of the FP8 layer with bugs planted in its scales."""

from dataclasses import replace

import pytest
import torch

from moetune.ops import reference
from moetune.spec import Shape
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workloads
from tests.tuner.fake_gpu import DEVICE

BLOCK = 128
SHAPE = Shape(4, 2, 512, 256, "fp8_block")
# Each takes scales of [experts, blocks of rows, blocks of K].
BUGS = {
    "every second K scale reused": lambda s: s[..., ::2].repeat_interleave(2, -1),
    "one constant scale": lambda s: s.mean().expand_as(s),
    "transposed": lambda s: s.mT.reshape(s.shape),
    "a neighbour expert's": lambda s: s.roll(1, 0),
    "the first half's for both, as gate's for up": lambda s: s.chunk(2, 1)[0].repeat(1, 2, 1),
}


def fp8_product(x, weights, scales):
    """Each 128 columns of a row of `x` are rounded to FP8 under a scale of their own."""
    groups = x.float().unflatten(1, (-1, BLOCK))
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448
    rounded = ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(1)
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return rounded @ (weights.float() * spread).T


def emulate(x):
    out = torch.zeros(x.hidden.shape)
    for expert in range(len(x.w_up)):
        tokens, slots = (x.topk_ids == expert).nonzero().T
        gate, up = fp8_product(x.hidden[tokens], x.w_up[expert], x.w_up_scale[expert]).chunk(2, 1)
        activated = (torch.nn.functional.silu(gate) * up).bfloat16()
        rows = fp8_product(activated, x.w_down[expert], x.w_down_scale[expert]).bfloat16()
        out[tokens] += rows * x.topk_weights[tokens, slots, None]
    return out.bfloat16()


def workload(shape, tokens, seed):
    return Workloads(shape, Routing(), seed, DEVICE, torch.device("cpu"))[tokens]


@pytest.fixture(scope="module", params=[(1, 0), (64, 1), (64, 2)], ids=str)
def work(request):
    return workload(SHAPE, *request.param)


def test_a_correct_layer_passes_with_a_margin(work):
    output = emulate(work.calls[-1])
    assert work.why_wrong(output) is None
    assert 0.02 < reference.output_error(output, work.expected) < 0.75 * work.tolerance


@pytest.mark.parametrize("scales", ["w_up_scale", "w_down_scale"])
@pytest.mark.parametrize("bug", BUGS)
def test_wrong_scales_fail(work, scales, bug):
    inputs = work.calls[-1]
    output = emulate(replace(inputs, **{scales: BUGS[bug](getattr(inputs, scales))}))
    assert "a row is off" in work.why_wrong(output)
    assert reference.output_error(output, work.expected) > 2 * work.tolerance
