"""A down GEMM that starts early. Fresh rows are NaN, so one that is read too soon shows."""

from dataclasses import replace

import pytest
import torch

from moetune.kernels.launcher import listing_launches
from moetune.kernels.layer import fused_experts
from moetune.ops import reference
from moetune.targets.native.config import LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8
from moetune.targets.native.space import swapped_fp8_config, widening_config
from tests.kernels.cases import (
    GEMMS,
    HOPPER,
    assert_close,
    assert_replays_side_by_side,
    layer_inputs,
    random_ids,
    shuffled_ids,
    sizes_around_tile_edges,
)
from tests.kernels.quantized import QuantizedLayer
from tests.kernels.test_fp8 import QUANTIZED_LIMIT, fp8_layer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")]

EXPERTS, TOP_K, HIDDEN, FFN = 32, 3, 1024, 384
PER_ROW_FP8 = replace(GEMMS["specialized"], block_k=128)
KINDS = {
    "wide": (GEMMS["specialized"], GEMMS["overlap"]),
    "unlike": (GEMMS["deep"], GEMMS["specialized-swap"]),
    "fp8_channel": (PER_ROW_FP8, replace(PER_ROW_FP8, overlap=1)),
    "fp8_block": (SPECIALIZED_FP8, SPECIALIZED_FP8),
    "fp8_block-unlike": (swapped_fp8_config(16), replace(SPECIALIZED_FP8, overlap=1)),
    "fp8_block-swapped": (SPECIALIZED_FP8, swapped_fp8_config(32)),
    "mxfp4": (widening_config(8, 256, 2), widening_config(8, 256, 2)),
    "int4_g32": (widening_config(16, 256, 2), widening_config(96, 128, 3, persistent=1)),
}


def block_fp8_layer(tokens):
    inputs, options = fp8_layer(tokens, EXPERTS, TOP_K, HIDDEN, FFN)

    def check(out):
        expected = reference.fused_experts(*inputs, **options)
        assert reference.output_error(out, expected) < QUANTIZED_LIMIT

    return inputs[4], lambda config: fused_experts(*inputs, config, **options), check


def layer_of(kind, tokens):
    """The expert ids, a function of the config that runs the layer, and a check of its result."""
    if kind.startswith("fp8_block"):
        return block_fp8_layer(tokens)
    if kind not in ("wide", "unlike"):
        layer = QuantizedLayer(kind, tokens, EXPERTS, TOP_K, HIDDEN, FFN, biased=True)
        return layer.ids, layer.run, layer.assert_right
    inputs = layer_inputs(tokens, EXPERTS, TOP_K, HIDDEN, FFN)

    def check(out):
        assert_close(out, reference.fused_experts(*inputs))

    return inputs[4], lambda config: fused_experts(*inputs, config), check


def config(kind, chain):
    return LayerConfig(SchedConfig(64, 128, chain=chain), *KINDS[kind]).flat()


@pytest.mark.parametrize("kind", KINDS)
def test_every_group_size_gives_the_bits_of_the_unchained_layer(kind):
    sizes = sizes_around_tile_edges(KINDS[kind][0].block_m)
    ids, run, check = layer_of(kind, sum(sizes) // TOP_K)
    ids.copy_(shuffled_ids(sizes, TOP_K))
    out = run(config(kind, 1))
    check(out)
    assert torch.equal(out, run(config(kind, 0)))


@pytest.mark.parametrize("tokens", [200, 6000])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_of_less_than_a_wave_or_of_many_follows_any_routing(kind, tokens):
    ids, run, _ = layer_of(kind, tokens)
    run(config(kind, 1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [run(config(kind, 1)) for _ in range(3)]
    uniform = random_ids(*ids.shape, EXPERTS)
    # To one expert, with half of the routes dropped, and with all of them dropped.
    for routing in (uniform, 0 * uniform, uniform - EXPERTS // 2, uniform - EXPERTS):
        ids.copy_(routing)
        expected = run(config(kind, 0))
        for _ in range(10):
            graph.replay()
            assert all(torch.equal(out, expected) for out in outs)


def test_only_two_hopper_gemms_with_a_combine_are_chained():
    inputs, (up, down) = layer_inputs(99, EXPERTS, 2, HIDDEN, FFN), KINDS["unlike"]

    def chained_launches(down):
        with listing_launches() as launches:
            fused_experts(*inputs, LayerConfig(SchedConfig(64, 128, chain=1), up, down).flat())
        named = [dict(zip(one.kernel.arg_names, one.arguments, strict=False)) for one in launches]
        return sum(arguments.get("pending") is not None for arguments in named)

    assert chained_launches(down) == 3
    assert chained_launches(replace(down, scatter=1)) == chained_launches(GEMMS["tma"]) == 0


def test_block_fp8_graphs_side_by_side_follow_any_routing():
    ids, run, _ = layer_of("fp8_block", 6000)
    uniform = random_ids(*ids.shape, EXPERTS)
    assert_replays_side_by_side(
        lambda: run(config("fp8_block", 1)),
        lambda: run(config("fp8_block", 0)),
        ids,
        (uniform, 0 * uniform, uniform - (EXPERTS - 2)),
    )
