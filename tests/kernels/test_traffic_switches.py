"""The scheduler's switches, prefetches and pacing change the time, and no bit."""

from dataclasses import replace

import pytest
import torch

from moetune.kernels import checks
from moetune.kernels.layer import fused_experts
from moetune.kernels.schedule import Routes, Tilings, new_tiling, sort_routes
from moetune.ops import reference
from moetune.targets.native.config import LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8
from moetune.targets.native.space import widening_config
from moetune.weights import BF16, BLOCK_FP8
from tests.kernels.cases import (
    GEMMS,
    HOPPER,
    among_nans,
    assert_close,
    assert_replays_side_by_side,
    layer_inputs,
    random_ids,
    shuffled_ids,
    sizes_around_tile_edges,
)
from tests.kernels.quantized import QuantizedLayer
from tests.kernels.test_fp8 import fp8_layer

on_hopper = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")]
RAGGED_SIZES = [530, 0, 513, 512, 641, 161, 5, 2890]
ALL_ON = dict.fromkeys(
    ("sched_ragged", "sched_pin", "sched_apart", "up_prefetch", "down_prefetch", "up_paced"), 1
)


def heights_by_expert(sizes, gemm, weights, ragged):
    """From the tile table, whose tiles must cover each row once."""
    ids = shuffled_ids(sizes, 1)
    position, order = torch.empty_like(ids[:, 0]), torch.empty_like(ids[:, 0])
    up, down = (new_tiling(len(ids), len(sizes), gemm, weights, ids, ragged) for _ in range(2))
    routes, sched = Routes(ids, len(sizes), None), SchedConfig(256, 128, ragged=ragged)
    sort_routes(
        routes, position, sched, checks.tensor_device(ids), tilings=Tilings(order, up, down)
    )
    header, *entries = up.table.view(-1, 4).tolist()
    heights, row = [[] for _ in sizes], 0
    for expert, band_start, end, packed in entries[: header[0]]:
        place, height = packed & 255, packed >> 16
        assert band_start + place * height == row
        heights[expert].append(min(height, end - row))
        row += heights[expert][-1]
    assert [sum(own) for own in heights] == sizes
    return heights


def test_a_ragged_cut_pads_no_more_than_one_unit_of_an_expert():
    heights = heights_by_expert(RAGGED_SIZES, GEMMS["specialized"], BF16, ragged=1)
    assert heights[0] == [160, 128, 128, 114]
    for size, own in zip(RAGGED_SIZES, heights, strict=True):
        units = [-(-height // 32) for height in own]
        assert (len(own), sum(units)) == (-(-size // 160), -(-size // 32))
        assert not units or max(units) - min(units) <= 1


@pytest.mark.parametrize(
    ("gemm", "weights", "ragged", "expected"),
    [
        (GEMMS["specialized"], BF16, 0, [160, 160, 160, 50]),
        (SPECIALIZED_FP8, BLOCK_FP8, 0, [106] * 5),
        (SPECIALIZED_FP8, BLOCK_FP8, 1, [128, 128, 128, 128, 18]),
        (GEMMS["tma"], BF16, 1, [64] * 8 + [18]),
    ],
)
def test_the_other_cuts(gemm, weights, ragged, expected):
    assert heights_by_expert([530], gemm, weights, ragged) == [expected]


@pytest.mark.parametrize("ragged", [0, 1])
@pytest.mark.parametrize("sizes", [[1], [0, 40, 3], RAGGED_SIZES], ids=len)
def test_programs_apart_write_the_same_tables(sizes, ragged):
    ids = shuffled_ids(sizes, 1)
    ids[1:2] = -1

    def sort(apart):
        position, order = torch.zeros_like(ids[:, 0]), torch.zeros_like(ids[:, 0])
        gemms = GEMMS["specialized"], GEMMS["tma-swap"]
        up, down = (new_tiling(len(ids), len(sizes), gemm, BF16, ids, ragged) for gemm in gemms)
        tables = up.table.zero_(), down.table.zero_()
        sched = SchedConfig(256, 128, ragged=ragged, apart=apart)
        routes, device = Routes(ids, len(sizes), None), checks.tensor_device(ids)
        sort_routes(routes, position, sched, device, tilings=Tilings(order, up, down))
        return torch.cat([position, order, *tables])

    assert torch.equal(sort(apart=1), sort(apart=0))


def plain_config(up, down=None):
    return LayerConfig(SchedConfig(64, 128, quantize=1), replace(up, overlap=0), down or up).flat()


def test_pinning_fp8_tokens_changes_no_value():
    inputs, options = fp8_layer(40, 4, 2, 256, 128)
    config = plain_config(replace(GEMMS["tma"], block_k=128))
    outs = [fused_experts(*inputs, config | {"sched_pin": pin}, **options) for pin in (0, 1)]
    assert torch.equal(*outs)


class TestOnHopper:
    pytestmark = on_hopper

    @pytest.mark.parametrize("name", ["overlap", "specialized-swap", "deep"])
    def test_every_group_size_on_views_of_odd_widths(self, name):
        sizes = sizes_around_tile_edges(GEMMS[name].block_m) + RAGGED_SIZES
        inputs = layer_inputs(sum(sizes), len(sizes), 1, 448, 328)
        inputs[1:3], inputs[4] = map(among_nans, inputs[1:3]), shuffled_ids(sizes, 1)
        out = fused_experts(*inputs, plain_config(GEMMS[name]) | ALL_ON)
        assert_close(out, reference.fused_experts(*inputs))
        assert torch.equal(out, fused_experts(*inputs, plain_config(GEMMS[name])))

    @pytest.mark.parametrize("tokens", [3, 9000])
    def test_block_fp8_with_fewer_and_more_tokens_than_are_held(self, tokens):
        inputs, options = fp8_layer(tokens, 32, 3, 1152, 384)
        config = plain_config(SPECIALIZED_FP8)
        expected = fused_experts(*inputs, config, **options)
        assert torch.equal(fused_experts(*inputs, config | ALL_ON, **options), expected)

    def test_ragged_tiles_of_4_bit_weights(self):
        layer = QuantizedLayer("mxfp4", sum(RAGGED_SIZES), len(RAGGED_SIZES), 1, 512, 256)
        layer.ids, config = (
            shuffled_ids(RAGGED_SIZES, 1),
            plain_config(widening_config(160, 128, 2)),
        )
        assert torch.equal(layer.check(config | {"sched_ragged": 1}), layer.run(config))

    def test_paced_graphs_side_by_side_follow_any_routing(self):
        inputs, config = layer_inputs(6000, 64, 3, 2048, 256), plain_config(GEMMS["specialized"])
        uniform = random_ids(6000, 3, 64)
        assert_replays_side_by_side(
            lambda: fused_experts(*inputs, config | ALL_ON),
            lambda: fused_experts(*inputs, config),
            inputs[4],
            (uniform, 0 * uniform, uniform - 62, uniform - 64),
        )
