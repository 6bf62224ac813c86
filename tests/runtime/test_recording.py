import numpy as np
import pytest
import torch

import moetune
from moetune.runtime import recording
from moetune.tuner.routing import parse_routing
from tests.runtime.layers import PLACE, SHAPE, Layer


def test_each_layer_gets_a_file_of_its_latest_ids_that_the_tuner_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "KEPT_TOKENS", 12)
    first, second, later = Layer.random(), Layer.random(seed=1), Layer.random(seed=2)
    with moetune.record_routing(tmp_path / "routing"):
        for x in (first, second):
            x.assert_right(moetune.fused_experts(*x.args))
        moetune.fused_experts(*first.args[:4], later.ids.long())
    moetune.fused_experts(*second.args)
    files = sorted((tmp_path / "routing").iterdir())
    recorded = [parse_routing(str(file), SHAPE).recorded.tolist() for file in files]
    assert recorded == [torch.cat([first.ids[4:], later.ids]).tolist(), second.ids.tolist()]


def test_a_rank_records_its_own_share_and_is_tuned_on_it(tmp_path):
    x = Layer.random(3)
    expert_map = torch.tensor([-1, -1, -1, -1, 0, 1, 2, 3], device=PLACE)
    ids = torch.tensor([[0, 5], [1, 2], [7, -1]], device=PLACE)
    with moetune.record_routing(tmp_path):
        moetune.fused_experts(*x.args[:4], ids, expert_map=expert_map)
    rank = SHAPE.in_variant(ep_size=2)
    [file] = tmp_path.glob("*.npy")
    assert parse_routing(str(file), rank).draw(rank, 3, 0, 0).tolist() == [
        [-1, 1],
        [-1, -1],
        [3, -1],
    ]


@pytest.mark.gpu
def test_a_graphs_replays_are_recorded(tmp_path):
    x, graph = Layer.random(), torch.cuda.CUDAGraph()
    with moetune.record_routing(tmp_path):
        moetune.fused_experts(*x.args)
        expected = [x.ids.clone()]
        with torch.cuda.graph(graph):
            moetune.fused_experts(*x.args)
        for seed in (1, 2):
            expected.append(x.ids.copy_(Layer.random(seed=seed).ids).clone())
            graph.replay()
    [file] = tmp_path.glob("*.npy")
    assert np.load(file).tolist() == torch.cat(expected).tolist()
