"""`moetune bench train` on a tiny layer. Without a GPU, it runs in the interpreter."""

import pytest
import torch

from moetune.bench import train_peers
from tests.bench.test_bench import bench  # noqa: F401

LAYER = "--shape", f"2,2,32,16,{'bf16' if torch.cuda.is_available() else 'fp16'}", "--tokens", "4"


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr("moetune.bench.train._ROUNDS", 1)


@pytest.mark.slow
def test_both_passes_are_checked_and_timed_and_a_wrong_peer_is_left_out(bench, monkeypatch):  # noqa: F811
    def right_only_forwards(x, *rest):
        return train_peers.torch_layer(2 * x - x.detach(), *rest)

    monkeypatch.setitem(train_peers.MODULES, "liger", "torch")
    monkeypatch.setitem(train_peers.LAYERS, "liger", right_only_forwards)
    document, text = bench("train", *LAYER, "--peers", "torch,liger")
    forward, both, frozen = document["results"]
    assert set(forward["latency_us"]) == {"moetune", "torch", "liger"}
    assert set(both["latency_us"]) == set(frozen["latency_us"]) == {"moetune", "torch"}
    assert "off by 1" in both["skipped"]["liger"]
    assert [len(row["errors"]["moetune"]) for row in document["results"]] == [1, 4, 2]
    flops = 18 * 4 * 2 * 32 * 16
    assert both["TFLOPS"] == pytest.approx(flops / both["latency_us"]["moetune"] / 1e6)
    assert document["missing"] == {"sonicmoe": "left out by --peers"}
    assert "MiB kept" in text


def test_layers_that_cannot_be_trained_are_refused(bench, cli):  # noqa: F811
    assert "fp8_block" in cli.refused("bench", "train", "--shape", "2,2,128,128,fp8_block")
    assert "--ep" in cli.refused("bench", "train", *LAYER, "--ep", "2")
