"""Both GEMMs in one kernel. Fresh rows are NaN, so one that is read too soon shows."""

import random
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from moetune.kernels import cache
from moetune.kernels.jit.rounds import plan_rounds, tile_of_turn
from moetune.kernels.jit.tiles import MAX_BAND
from moetune.kernels.launcher import launch
from moetune.kernels.layer import fused_experts
from moetune.kernels.plan import Step
from moetune.kernels.projection import Extras
from moetune.ops import reference
from moetune.spec import is_gated
from moetune.targets.native.config import LayerConfig, SchedConfig
from tests.kernels.cases import (
    DEVICE,
    GEMMS,
    HOPPER,
    among_nans,
    assert_close,
    assert_replays_side_by_side,
    layer_inputs,
    randn,
    random_ids,
    shuffled_ids,
    sizes_around_tile_edges,
)

UPS, DOWNS, TURNS = 3, 5, 2048
TILES = ("specialized", "specialized-swap", "paired", "deep")


@triton.jit
def list_turns(
    header, held_rows, programs, out, UPS: tl.constexpr, DOWNS: tl.constexpr, TURNS: tl.constexpr
):
    """Each turn's up tile, or its down tile as -1 - number."""
    turn = tl.arange(0, TURNS)
    is_up, number = tile_of_turn(turn, plan_rounds(header, held_rows, programs, UPS), UPS, DOWNS)
    tl.store(out + turn, tl.where(is_up, number, -1 - number))


@pytest.mark.parametrize("seed", range(25))
def test_every_tile_has_one_turn_and_a_down_tile_follows_any_band_that_holds_it(seed):
    rng = random.Random(seed)
    row_tiles, rows = rng.choice([0, 1, 16, 17, rng.randrange(256)]), rng.randint(1, 160)
    header = torch.tensor([row_tiles, 0, 0, row_tiles * rows], dtype=torch.int32, device=DEVICE)
    out = header.new_empty(TURNS)
    held_rows, programs = rng.randrange(9000), rng.randint(2, 264)
    launch(list_turns, 1, header, held_rows, programs, out, UPS=UPS, DOWNS=DOWNS, TURNS=TURNS)
    ups = downs = 0
    for tile in out[: row_tiles * (UPS + DOWNS)].tolist():
        if tile >= 0:
            assert tile == ups
            ups += 1
        else:
            assert -1 - tile == downs
            assert ups >= min(downs // DOWNS + MAX_BAND.value, row_tiles) * UPS
            downs += 1
    assert (ups, downs) == (row_tiles * UPS, row_tiles * DOWNS)


def config(name, **changes):
    tile = GEMMS[name]
    return LayerConfig(SchedConfig(64, 128), tile, replace(tile, merged=1)).flat() | changes


def run(inputs, config, merges=True, **options):
    steps = []
    out = fused_experts(*inputs, config, after_step=steps.append, **options)
    assert (Step.MERGED in steps) == merges
    return out


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
class TestOnHopper:
    @pytest.mark.parametrize("switches", [0, 1])
    @pytest.mark.parametrize("name", TILES)
    def test_every_group_size_on_views_gives_the_bits_of_two_kernels(self, name, switches):
        sizes = [*sizes_around_tile_edges(GEMMS[name].block_m), 2890, *[1] * 70]
        inputs = layer_inputs(sum(sizes), len(sizes), 1, 448, 320)
        inputs[:3], inputs[4] = map(among_nans, inputs[:3]), shuffled_ids(sizes, 1)
        names = ("sched_ragged", "sched_pin", "up_prefetch", "down_compact", "down_held")
        merged = config(name, **dict.fromkeys(names, switches))
        out = run(inputs, merged)
        assert_close(out, reference.fused_experts(*inputs))
        apart = merged | {"down_merged": 0, "down_stages": 3}
        assert torch.equal(out, run(inputs, apart, merges=False))

    @pytest.mark.parametrize(
        ("dtype", "activation", "hidden", "ffn"),
        [(torch.float16, "silu", 64, 64), (torch.bfloat16, "relu2_no_mul", 1024, 576)],
        ids=str,
    )
    def test_other_types_activations_and_a_single_step(self, dtype, activation, hidden, ffn):
        inputs = layer_inputs(700, 48, 3, hidden, ffn, dtype, is_gated(activation))
        out = run(inputs, config("deep", down_compact=1), activation=activation)
        assert_close(out, reference.fused_experts(*inputs, activation=activation))

    @pytest.mark.parametrize("held_rows", [0, 5000])
    @pytest.mark.parametrize("name", ["specialized", "paired"])
    def test_graphs_side_by_side_follow_any_routing(self, name, held_rows, monkeypatch):
        monkeypatch.setattr(cache, "rows_in_flight", lambda *_: held_rows)
        inputs, uniform = layer_inputs(6000, 256, 3, 2048, 128), random_ids(6000, 3, 256)
        few = uniform.masked_fill(torch.rand_like(inputs[3]) > 0.02, -1)
        assert_replays_side_by_side(
            lambda: run(inputs, config(name)),
            lambda: run(inputs, config(name, down_merged=0), merges=False),
            inputs[4],
            (uniform, 0 * uniform, uniform % 7, few, uniform - 256),
        )

    def test_two_kernels_serve_what_it_lacks(self):
        odd = layer_inputs(99, 8, 2, 256, 72)
        assert_close(run(odd, config("deep"), merges=False), reference.fused_experts(*odd))
        inputs = layer_inputs(99, 8, 2, 256, 128)
        expected = run(inputs, config("deep"))
        zeros = Extras(bias=0 * randn(8, 256))
        for side in ("up_extras", "down_extras"):
            assert torch.equal(run(inputs, config("deep"), False, **{side: zeros}), expected)
        inputs[2] = inputs[2].mT.contiguous().mT
        assert_close(run(inputs, config("deep"), merges=False), expected.float())
