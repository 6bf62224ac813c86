from dataclasses import replace

import pytest
import torch

from moetune.errors import IllegalConfigError
from moetune.kernels import addressing
from moetune.kernels.layer import fused_experts
from moetune.kernels.plan import Batch, LayerProblem, Step, plan_layer
from moetune.spec.devices import find_device
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8
from moetune.weights import BF16, BLOCK_FP8
from tests.runtime.layers import Layer

H100 = find_device("NVIDIA H100 80GB HBM3")
DIRECT = GemmConfig(1, 8, 512, 1, 2)
PORTABLE = GemmConfig(16, 64, 128, 2, 4)
SCATTER = replace(PORTABLE, scatter=1)
HOPPER = GemmConfig(160, 256, 64, 4, 8, tma=1, persistent=1, specialized=1)


def plan(up, down, weights=BF16, routes=64, serves=True, **sched):
    config = LayerConfig(SchedConfig(64, 128, **sched), up, down).flat()
    return plan_layer(LayerProblem(Batch.of(routes), True, weights, serves, serves), config, H100)


@pytest.mark.parametrize(
    ("planned", "steps"),
    [
        (plan(PORTABLE, PORTABLE), "sort up down combine"),
        (plan(PORTABLE, PORTABLE, inline=1), "up down combine"),
        (plan(PORTABLE, PORTABLE, inline=1, routes=65), "sort up down combine"),
        (plan(PORTABLE, SCATTER, inline=1), "sort up down_scatter"),
        (plan(DIRECT, DIRECT), "up_direct down_direct"),
        (plan(DIRECT, DIRECT, BLOCK_FP8, quantize=1), "up_direct down_direct"),
        (plan(DIRECT, PORTABLE, BLOCK_FP8), "sort up_direct quantize_activated down combine"),
        (plan(PORTABLE, DIRECT, BLOCK_FP8), "sort quantize_tokens up down_direct"),
        (plan(SPECIALIZED_FP8, SPECIALIZED_FP8, BLOCK_FP8, quantize=1), "sort up down combine"),
        (
            plan(PORTABLE, PORTABLE, BLOCK_FP8, inline=1, quantize=1),
            "quantize_tokens up quantize_activated down combine",
        ),
    ],
)
def test_the_steps_follow_the_config(planned, steps):
    assert [step.value for step in planned.steps] == steps.split()


def test_the_portable_kernel_stands_in_where_the_hopper_kernel_cannot_run():
    assert plan(HOPPER, HOPPER).up == HOPPER
    for planned in (plan(HOPPER, HOPPER, serves=False), plan(HOPPER, HOPPER, inline=1)):
        assert not planned.up.specialized
        assert not planned.down.specialized


def test_an_illegal_config_has_no_plan():
    with pytest.raises(IllegalConfigError, match="cannot be 160: in fp8_block"):
        plan(HOPPER, HOPPER, BLOCK_FP8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_hopper_kernel_gets_no_fp32_tokens_beside_fp8_weights(dtype, monkeypatch):
    monkeypatch.setattr(addressing, "can_build_hopper", lambda: True)
    hidden = torch.empty(8, 256, dtype=dtype)
    weights = torch.empty(2, 256, 256, dtype=torch.float8_e4m3fn)
    served = (
        addressing.hopper_serves_up(hidden, weights),
        addressing.hopper_serves_down(hidden, weights, True),
    )
    assert served == (dtype != torch.float32,) * 2


def test_the_layer_reports_each_step_that_it_launches():
    x, seen = Layer.random(), []
    config = LayerConfig(SchedConfig(64, 128), PORTABLE, PORTABLE).flat()
    x.assert_right(fused_experts(*x.args, config, after_step=seen.append))
    assert seen == [Step.SORT, Step.UP, Step.DOWN, Step.COMBINE]


def plan_merged(up, down=HOPPER, weights=BF16, merges=True):
    config = LayerConfig(SchedConfig(64, 128, chain=1), up, replace(down, merged=1)).flat()
    problem = LayerProblem(Batch.LARGE, True, weights, True, True, hopper_merges=merges)
    return plan_layer(problem, config, H100)


def test_merged_gemms_share_the_up_tile_with_as_many_stages_as_fit():
    deep = GemmConfig(96, 128, 64, 8, 4, tma=1, swap=1, persistent=1, specialized=1)
    planned = plan_merged(deep, replace(HOPPER, compact=1))
    assert planned.steps == (Step.SORT, Step.MERGED, Step.COMBINE)
    assert planned.up == planned.down == replace(deep, stages=7, compact=1, merged=1)
    assert not planned.chained


def test_the_gemms_stay_apart_where_the_merged_kernel_cannot_run():
    for planned in (
        plan_merged(HOPPER, merges=False),
        plan_merged(PORTABLE),
        plan_merged(HOPPER, PORTABLE),
        plan_merged(HOPPER, replace(HOPPER, scatter=1)),
        plan_merged(SPECIALIZED_FP8, SPECIALIZED_FP8, BLOCK_FP8),
    ):
        assert Step.UP in planned.steps and Step.MERGED not in planned.steps
