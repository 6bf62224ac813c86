"""An expert-parallel rank is tuned and resolved on the load that it really gets."""

import pytest
import torch

import moetune
from moetune.ops import get_op, reference, shape_of
from moetune.spec import Key, Shape, rank_share
from moetune.targets import get_target
from moetune.targets.native import binding
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workloads
from tests.runtime.layers import PLACE, SHAPE, Layer, config, entry, write
from tests.samples import H100

RANK = Shape(16, 8, 4096, 1536).in_variant(ep_size=8)


def test_each_ep_size_takes_its_own_row(tmp_path, launched):
    rows = [
        entry(8, config(n), SHAPE.in_variant(ep_size)) for n, ep_size in ((2, 1), (3, 2), (4, 4))
    ]
    moetune.configure(write(tmp_path / "t.json", *rows))
    x, expert_map = Layer.random(), torch.arange(8, device=PLACE) - 4
    for options in ({}, {"expert_map": expert_map}, {"ep_size": 4}):
        moetune.fused_experts(*x.args, **options)
    assert launched == [config(2), config(3), config(4)]
    assert moetune.explain(x.w_down, 2, 8, ep_size=8).match == "default"


@pytest.mark.parametrize("unordered", [False, True])
def test_a_rank_survives_its_key(unordered):
    rank = RANK.in_variant(8, unordered)
    again = shape_of(Key.of(H100.name, rank, 1))
    assert (again, again.ep_size, again.unordered) == (rank, 8, unordered)


def test_a_rank_with_fewer_experts_than_top_k_keeps_its_load():
    top_k, ep_size = rank_share(experts=1, top_k=2, ep_size=8)
    assert Shape(1, top_k, 64, 64).in_variant(ep_size).local_routes(1024) == 1024 * 2 // 8


def test_the_default_rule_and_the_floor_follow_the_local_load():
    native, op, whole = get_target("native"), get_op(RANK.op), RANK.in_variant()
    tile = [
        native.default_config(H100, shape, tokens)["up_block_m"]
        for shape, tokens in ((RANK, 256), (whole, 32), (whole, 256))
    ]
    assert tile[0] == tile[1] < tile[2]
    assert op.flops(RANK, 8192) == op.flops(whole, 1024)


def test_the_drawn_routes_reach_the_rank_in_its_share():
    ids = Routing().draw(RANK, 4096, 0, 0)
    assert (ids >= 0).mean() == pytest.approx(1 / 8, rel=0.05)
    assert all(Routing().draw(RANK, 1, 0, index).max() >= 0 for index in range(20))


def test_the_tuners_workload_runs_through_an_expert_map():
    rank = SHAPE.in_variant(ep_size=4)
    work = Workloads(rank, Routing(), 0, H100, torch.device(PLACE))[16]
    inputs = work.calls[-1]
    assert 0 < (inputs.local_ids() >= 0).sum() < 16
    out = binding.bind(rank, inputs, config())()
    assert reference.output_error(out, work.expected) < rank.weights.tolerance
