"""The down GEMM that adds its rows straight into the output."""

import pytest
import torch

from moetune.kernels import cache
from moetune.kernels.layer import fused_experts
from moetune.ops import reference
from tests.kernels.cases import (
    GEMMS,
    HALF,
    among_nans,
    assert_close,
    assert_replays_with_changed_routing,
    gemm_config,
    layer_config,
    layer_inputs,
    named,
    shuffled_ids,
    sizes_around_tile_edges,
)

SCATTERING = [name for name, gemm in GEMMS.items() if gemm.splits == 1 and not gemm.overlap]


def check(inputs, name, **settings):
    out = fused_experts(*inputs, layer_config(name, scatter=1, **settings))
    assert_close(out, reference.fused_experts(*inputs))
    return out


@pytest.mark.parametrize("name", named(*SCATTERING))
def test_every_group_size_around_a_tile_edge(name):
    sizes = sizes_around_tile_edges(gemm_config(name).block_m)
    inputs = layer_inputs(sum(sizes) // 3, len(sizes), 3, 192, 64)
    inputs[4] = shuffled_ids(sizes, 3)
    check(inputs, name)


@pytest.mark.parametrize("name", named("pointer-swap", "specialized"))
@pytest.mark.parametrize("hidden", [63, 100, 328])
@pytest.mark.parametrize("dtype", [HALF, torch.float16][: 1 + (torch.float16 != HALF)])
def test_tiles_that_overhang_add_nothing_to_the_next_token(name, hidden, dtype):
    inputs = layer_inputs(gemm_config(name).block_m + 10, 3, 2, hidden, 64, dtype)
    inputs[:3] = map(among_nans, inputs[:3])
    check(inputs, name)


@pytest.mark.parametrize("name", named("tma-swap", "specialized"))
@pytest.mark.parametrize("inline", [0, 1])
def test_ids_outside_the_experts_add_exactly_zero(name, inline):
    hidden, _, _, weights, ids = inputs = layer_inputs(12, 4, 2, 64, 64)
    ids[0, 1], ids[1, 0], ids[2] = -1, 4, -1
    hidden[2], weights[2], weights[0, 1] = torch.nan, torch.inf, torch.nan
    assert not check(inputs, name, inline=inline)[2].any()


def test_after_a_direct_up_gemm_and_with_16_bit_weights():
    inputs = layer_inputs(5, 4, 3, 200, 40)
    inputs[3] = inputs[3].to(HALF)
    check(inputs, "direct", down="tma-swap")


@pytest.mark.parametrize("name", named("pointer", "tma-persistent", "specialized"))
@pytest.mark.parametrize("passes", [2, 99])
def test_passes_over_the_columns_cover_each_once(name, passes, monkeypatch):
    monkeypatch.setattr(cache, "scatter_passes", lambda *_: passes)
    monkeypatch.setattr(cache, "release", lambda *_: None)
    gemm = gemm_config(name)  # two row tiles to an expert, and a last pass that is narrower
    check(layer_inputs(2 * gemm.block_m, 3, 2, 5 * gemm.block_n - 16, 64), name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", named(*SCATTERING))
def test_two_routes_repeat_bit_for_bit(name):
    inputs = layer_inputs(6000, 32, 2, 2048, 256)
    first = check(inputs, name, pin=1)
    for _ in range(5):
        assert torch.equal(fused_experts(*inputs, layer_config(name, scatter=1)), first)


@pytest.mark.gpu
@pytest.mark.parametrize("name", named("tma", "specialized"))
def test_a_graph_starts_each_replay_from_zero(name):
    inputs, config = layer_inputs(500, 16, 8, 256, 64), layer_config(name, scatter=1)
    assert_replays_with_changed_routing(inputs, config)
