"""Tiles that two multiprocessors share. They give the bits of the tile that stands in for them."""

from dataclasses import replace

import pytest
import torch

from moetune.errors import IllegalConfigError
from moetune.kernels.grouped_mm import grouped_mm
from moetune.kernels.launcher import listing_launches
from moetune.kernels.layer import fused_experts
from moetune.kernels.plan import Batch, LayerProblem, plan_layer
from moetune.kernels.projection import Extras
from moetune.ops import reference
from moetune.spec import GemmShape, Shape
from moetune.spec.devices import find_device
from moetune.targets.native import clusters
from moetune.targets.native.clusters import CLUSTERED, triton_has_clusters
from moetune.targets.native.config import LayerConfig, SchedConfig, unclustered
from moetune.targets.native.target import TARGET
from moetune.weights import BF16, BLOCK_FP8
from tests.kernels.cases import (
    DEVICE,
    GEMMS,
    GPU,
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

H100 = find_device("NVIDIA H100 80GB HBM3")


def config(down=CLUSTERED, up=GEMMS["specialized"], **sched):
    return LayerConfig(SchedConfig(64, 128, **sched), up, down).flat()


def plan(config, weights=BF16, clusters=True):
    problem = LayerProblem(Batch.LARGE, True, weights, True, True, hopper_clusters=clusters)
    return plan_layer(problem, config, H100)


def test_a_clustered_gemm_is_not_chained_but_its_stand_in_is():
    clustered, plain = (plan(config(chain=1), clusters=has) for has in (True, False))
    assert (clustered.down.block_m, clustered.chained) == (256, False)
    assert (plain.down.block_m, plain.chained) == (128, True)


@pytest.mark.parametrize(
    ("illegal", "weights"),
    [
        (config(up=replace(CLUSTERED, overlap=0)), BF16),
        (config(replace(CLUSTERED, overlap=0)), BF16),
        (config(replace(CLUSTERED, block_k=128), GEMMS["pointer-swap"]), BLOCK_FP8),
    ],
)
def test_other_uses_are_refused(illegal, weights):
    with pytest.raises(IllegalConfigError, match="256 rows needs 16-bit weights, overlap and no"):
        plan(illegal, weights)


@pytest.mark.parametrize("has_clusters", [False, True])
@pytest.mark.parametrize("shape", [Shape(8, 1, 4096, 3584), GemmShape.of(8, 4096, 4096)])
def test_the_search_tries_it_only_where_it_runs_and_is_filled(shape, has_clusters, monkeypatch):
    monkeypatch.setattr(clusters, "triton_has_clusters", lambda: has_clusters)

    def choices(tokens):
        parts = TARGET.search_space(H100, shape, tokens).values()
        found = [one for part in parts for one in part]
        return [one for one in found if 256 in (one.get("block_m"), one.get("down_block_m"))]

    assert not choices(1024)
    assert len(choices(4096)) == has_clusters
    for choice in choices(4096):
        TARGET.check_config(TARGET.default_config(H100, shape, 4096) | choice, H100, shape)


@pytest.mark.skipif(GPU and not HOPPER, reason="needs a Hopper GPU, or none")
def test_it_runs_under_any_triton_and_with_biases():
    inputs, extras = layer_inputs(20, 3, 2, 128, 64), Extras(bias=randn(3, 128))
    assert_close(fused_experts(*inputs, config()), reference.fused_experts(*inputs))
    out, expected = (
        fused_experts(*inputs, config(down), down_extras=extras)
        for down in (CLUSTERED, unclustered(CLUSTERED))
    )
    assert torch.equal(out, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.skipif(not triton_has_clusters(), reason="needs Triton 3.9 or newer")
class TestOnHopper:
    @pytest.mark.parametrize(
        ("k", "k_major", "dtype"),
        [(40, True, torch.float16), (712, True, torch.bfloat16), (320, False, torch.bfloat16)],
        ids=str,
    )
    def test_grouped_mm_with_every_group_size_and_unused_rows(self, k, k_major, dtype):
        sizes = [*sizes_around_tile_edges(256), 9000]
        offs = torch.tensor(sizes, device=DEVICE).cumsum(0).int()
        a, b = among_nans(randn(sum(sizes) + 300, k, dtype=dtype)), randn(len(sizes), k, 648)
        b = among_nans(b.to(dtype).mT.contiguous()).mT if k_major else among_nans(b)
        with listing_launches() as launches:
            grouped_mm(a, b, offs, CLUSTERED)
        assert launches[-1].kernel.__name__ == "clustered_gemm"
        out = grouped_mm(a, b, offs, CLUSTERED)
        assert_close(out, reference.grouped_mm(a, b, offs))
        assert torch.equal(out, grouped_mm(a, b, offs, unclustered(CLUSTERED)))

    @pytest.mark.parametrize("switch", [0, 1])
    def test_a_layer_with_every_group_size(self, switch):
        sizes = [*sizes_around_tile_edges(256), 2890]
        inputs = layer_inputs(sum(sizes), len(sizes), 1, 448, 328)
        inputs[4], down = shuffled_ids(sizes, 1), replace(CLUSTERED, compact=switch)
        out = fused_experts(*inputs, config(down, ragged=switch))
        assert_close(out, reference.fused_experts(*inputs))
        assert torch.equal(out, fused_experts(*inputs, config(unclustered(down))))

    def test_graphs_side_by_side_follow_any_routing(self):
        inputs, uniform = layer_inputs(6000, 64, 3, 2048, 256), random_ids(6000, 3, 64)
        assert_replays_side_by_side(
            lambda: fused_experts(*inputs, config()),
            lambda: fused_experts(*inputs, config(unclustered(CLUSTERED))),
            inputs[4],
            (uniform, 0 * uniform, uniform - 63, uniform - 64),
        )
