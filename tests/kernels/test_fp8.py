from dataclasses import replace
from itertools import product

import pytest
import torch

from moetune.kernels import checks
from moetune.kernels.layer import fused_experts
from moetune.ops import reference
from moetune.spec import Shape, is_gated
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8, SWAPPED_FP8_ROWS
from moetune.targets.native.space import swapped_fp8_config
from moetune.weights import BLOCK_FP8, weight_format
from tests.kernels.cases import (
    DIRECT,
    GPU,
    HOPPER,
    among_nans,
    layer_inputs,
    shuffled_ids,
    sizes_around_tile_edges,
)

pytestmark = pytest.mark.skipif(
    GPU and checks.current_device().capability < 89, reason="this GPU has no FP8"
)

PORTABLE = GemmConfig(64, 128, 128, 3, 4, tma=1)
KINDS = {
    "portable": PORTABLE,
    "narrow": GemmConfig(16, 64, 128, 3, 4, swap=1),
    "wide": GemmConfig(16, 256, 128, 3, 4, tma=1, swap=1),
    "split": GemmConfig(16, 256, 128, 3, 4, tma=1, swap=1, splits=2),
    "specialized": SPECIALIZED_FP8 if HOPPER or not GPU else PORTABLE,
    "swapped": swapped_fp8_config(16) if HOPPER or not GPU else PORTABLE,
    "direct": DIRECT,
}
# Without a GPU it would run as "portable", so only its pair with itself is kept.
SPECIALIZED = pytest.param("specialized", marks=pytest.mark.gpu)
SWAPPED = pytest.param("swapped", marks=pytest.mark.gpu)
PAIRS = [
    pair
    for pair in product(KINDS, KINDS)
    if GPU or pair[0] == pair[1] or not {"wide", "split", "specialized", "swapped"} & set(pair)
]
# The interpreter rounds to FP8 less well than a GPU does.
QUANTIZED_LIMIT = 0.1 if GPU else 0.3


def fp8_layer(tokens, experts, top_k, hidden, ffn, activation="silu"):
    inputs = layer_inputs(tokens, experts, top_k, hidden, ffn, gated=is_gated(activation))
    # Blocks and rows of very different size, so that a scale from the wrong one shows.
    for weights in inputs[1:3]:
        blocks = weights.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
        blocks *= 2 ** (3 * torch.rand_like(blocks[:, :, :1, :, :1]) - 2)
    inputs[0] *= 2 ** (2 * torch.rand_like(inputs[0][:, :1]) - 1)
    (inputs[1], up), (inputs[2], down) = map(BLOCK_FP8.quantize, inputs[1:3])
    return inputs, {"w_up_scale": up, "w_down_scale": down, "activation": activation}


def check(inputs, options, up, down, inline=0, **changes):
    config = LayerConfig(SchedConfig(64, 128, inline), KINDS[up], KINDS[down]).flat() | changes
    out = fused_experts(*inputs, config, **options)
    # Two direct kernels quantise nothing.
    limit = weight_format("bf16").tolerance if up == down == "direct" else QUANTIZED_LIMIT
    assert reference.output_error(out, reference.fused_experts(*inputs, **options)) < limit
    return out


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_default_rule(tokens):
    inputs, options = fp8_layer(tokens, 3, 2, 256, 384)
    shape = Shape(3, 2, 256, 384, "fp8_block")
    config = rules.default_config(checks.current_device(), shape, tokens)
    out = fused_experts(*inputs, config, **options)
    expected = reference.fused_experts(*inputs, **options)
    assert reference.output_error(out, expected) < QUANTIZED_LIMIT


@pytest.mark.parametrize(("up", "down"), PAIRS)
def test_every_pair_of_kernels(up, down):
    inputs, options = fp8_layer(70 if GPU else 2, 3, 2, 256, 384)
    inputs[4][1, 0] = -1
    check(inputs, options, up, down)


@pytest.mark.parametrize("kind", KINDS)
def test_one_token_with_no_scheduler(kind):
    check(*fp8_layer(1, 3, 2, 384, 128), kind, kind, inline=1)


@pytest.mark.parametrize("kind", [SPECIALIZED, SWAPPED, "portable", "direct", "wide"])
@pytest.mark.parametrize("activation", ["gelu_tanh", "silu_no_mul"])
def test_views_and_widths_of_an_odd_number_of_blocks(kind, activation):
    inputs, options = fp8_layer(150 if GPU else 2, 2, 2, 384, 384, activation)
    inputs[0] = among_nans(inputs[0], 3)
    check(inputs, options, kind, kind)
    inputs[1:3] = (weights.mT.contiguous().mT for weights in inputs[1:3])
    check(inputs, options, kind, kind)


@pytest.mark.parametrize("tokens", [3, 1100 if GPU else 40])
@pytest.mark.parametrize("kind", ["portable", SPECIALIZED])
def test_quantising_in_the_scheduler_changes_no_value(kind, tokens):
    inputs, options = fp8_layer(tokens, 3, 2, 384, 128)
    inputs[0] = among_nans(inputs[0], 3)
    fused = check(inputs, options, kind, kind, sched_quantize=1)
    assert torch.equal(fused, check(inputs, options, kind, kind))


@pytest.mark.parametrize("up", ["wide", "specialized"])
def test_fused_quantisation_needs_no_launch_of_its_own(up, monkeypatch):
    if up == "specialized" and not HOPPER:
        pytest.skip("only a Hopper GPU runs the specialized kernel")
    monkeypatch.delattr("moetune.kernels.layer_steps.quantize")
    check(*fp8_layer(9, 3, 2, 256, 256), up, "portable", sched_quantize=1)


@pytest.mark.parametrize("kind", ["narrow", "portable", SPECIALIZED, SWAPPED])
def test_scatter(kind):
    inputs, options = fp8_layer(300 if GPU else 9, 5, 3, 384, 128)
    inputs[4][1, 0] = -1
    check(inputs, options, kind, kind, down_scatter=1)


@pytest.mark.parametrize("kind", ["portable", SPECIALIZED])
def test_every_group_size_around_a_tile_edge(kind):
    sizes = sizes_around_tile_edges(KINDS[kind].block_m)
    inputs, options = fp8_layer(sum(sizes), len(sizes), 1, 128, 128)
    inputs[4] = shuffled_ids(sizes, 1)
    check(inputs, options, kind, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [200, 3000])
def test_many_waves_repeat_bit_for_bit(tokens):
    inputs, options = fp8_layer(tokens, 64, 4, 1024, 768)
    first = check(inputs, options, "specialized", "specialized")
    for _ in range(5):
        assert torch.equal(check(inputs, options, "specialized", "specialized"), first)


HOPPER_TILES = {
    **{f"swapped-{rows}": swapped_fp8_config(rows) for rows in SWAPPED_FP8_ROWS},
    "overlapped": replace(SPECIALIZED_FP8, overlap=1),
}


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(("ffn", "compact"), [(128, 0), (384, 0), (384, 1)])
@pytest.mark.parametrize("name", HOPPER_TILES)
def test_hoppers_other_tiles_give_the_bits_of_the_plain_one(name, ffn, compact):
    """With a single step or several, and enough tiles that a program takes unlike ones in a row."""
    tile = HOPPER_TILES[name]
    sizes = 8 * [*sizes_around_tile_edges(tile.block_m), 7, 8, 9]
    inputs, options = fp8_layer(sum(sizes), len(sizes), 1, 640, ffn)
    inputs[4] = shuffled_ids(sizes, 1)
    expected = check(inputs, options, "specialized", "specialized", down_compact=compact)
    sched = SchedConfig(64, 128, ragged=compact)
    config = LayerConfig(sched, replace(tile, overlap=0), replace(tile, compact=compact)).flat()
    assert torch.equal(fused_experts(*inputs, config, **options), expected)
