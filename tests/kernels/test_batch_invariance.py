"""A token gets the same bits whatever the batch, and whatever config that resolved to.

Rounding to 16 bits hides nearly every small difference, so on a GPU many tokens are compared.
"""

import hashlib
from dataclasses import replace

import pytest
import torch

from moetune.kernels import checks
from moetune.runtime.resolver import Resolver
from moetune.spec import Shape
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8
from moetune.targets.native.space import swapped_fp8_config, widening_config
from moetune.weights import weight_format
from tests.kernels.cases import DIRECT, GEMMS, GPU, HOPPER, among_nans
from tests.kernels.quantized import Projection, QuantizedLayer

EXPERTS, TOP_K, HIDDEN, FFN = (16, 4, 1024, 512) if GPU else (4, 3, 256, 128)
FLOATS = "bf16" if GPU else "fp16"
# Each format, with its activation and whether it has biases.
LAYERS = {
    "floats": (FLOATS, "silu", False),
    "fp16-biased": ("fp16", "gelu_tanh", True),
    "fp8_block": ("fp8_block", "silu", False),
    "fp8_block64": ("fp8_block64", "silu", True),
    "fp8_channel": ("fp8_channel", "silu", True),
    "fp8_tensor": ("fp8_tensor", "silu", False),
    "int4": ("int4_g64_zeros", "silu", False),
    "mxfp4": ("mxfp4", "swiglu_oai", True),
    "nvfp4": ("nvfp4", "silu", False),
}
SCHED = SchedConfig(64, 128)


def make_layer(name, tokens, hidden=HIDDEN):
    dtype, activation, biased = LAYERS[name]
    if "fp8" in dtype and GPU and checks.current_device().capability < 89:
        pytest.skip("this GPU has no FP8")
    in_blocks = dtype.startswith("fp8_block")
    sizes = tokens, EXPERTS, TOP_K, hidden, FFN
    layer = QuantizedLayer(FLOATS if in_blocks else dtype, *sizes, biased=biased)
    for side in ("up", "down"):
        one = getattr(layer, side)
        if in_blocks:
            layer.format = weight_format(dtype)
            stored = layer.format.quantize(one.floats)
            setattr(
                layer, side, Projection(*stored, layer.format.dequantize(*stored), bias=one.bias)
            )
        elif dtype == "fp16":
            layer.hidden, one.values = layer.hidden.half(), one.values.half()
    return layer, {"activation": activation}


def in_batches(layer, size, config, count=None, **options):
    """The results of the first `count` tokens, taken `size` at a time."""
    whole, results = (layer.hidden, layer.weights, layer.ids), []
    for first in range(0, count or len(layer.hidden), size):
        layer.hidden, layer.weights, layer.ids = (one[first : first + size] for one in whole)
        results.append(layer.run(config, batch_invariant=True, **options))
    layer.hidden, layer.weights, layer.ids = whole
    return torch.cat(results)


def resolved(layer, tokens):
    shape = Shape(EXPERTS, TOP_K, HIDDEN, FFN, layer.format.name)
    return Resolver().resolve(checks.current_device(), shape, tokens).config


@pytest.mark.parametrize("name", LAYERS)
def test_a_token_alone_and_direct_has_its_bits_in_a_split_or_scattered_batch(name):
    layer, options = make_layer(name, 3)
    tile = GemmConfig(16, 64, layer.format.activation_group or 128, 2, 4, swap=1)
    direct = LayerConfig(SCHED, DIRECT, DIRECT).flat()
    other = LayerConfig(SCHED, replace(tile, splits=2), replace(tile, scatter=1)).flat()
    together = in_batches(layer, 3, other, **options)
    layer.assert_right(together, **options)
    assert torch.equal(in_batches(layer, 1, direct, **options), together)
    # Without the option these two differ, so the comparison above can fail.
    assert not torch.equal(layer.run(direct, **options), together)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens", [4096, 500, 40])
def test_a_token_has_the_same_bits_alone_and_in_a_batch(name, tokens):
    layer, options = make_layer(name, max(tokens, 520 // tokens * tokens))
    layer.ids[5::7, 1] = -1
    together = in_batches(layer, tokens, resolved(layer, tokens), **options)
    alone = in_batches(layer, 1, resolved(layer, 1), 500, **options)
    assert int((alone != together[:500]).sum()) == 0
    layer.assert_right(together, **options)


@pytest.mark.gpu
def test_rows_of_weights_that_are_not_whole_cache_lines_keep_one_order():
    layer, options = make_layer("mxfp4", 500, hidden=2880)
    together = in_batches(layer, 500, resolved(layer, 500), **options)
    assert torch.equal(in_batches(layer, 4, resolved(layer, 4), **options), together)


@pytest.mark.parametrize("name", ["floats", "int4"])
def test_how_the_tokens_lie_in_memory_changes_nothing(name):
    layer, options = make_layer(name, 500 if GPU else 2)
    config, size = resolved(layer, 500), len(layer.hidden)
    dense = in_batches(layer, size, config, **options)
    layer.hidden = among_nans(layer.hidden, margin=3)
    assert torch.equal(in_batches(layer, size, config, **options), dense)


WIDE_FP8 = GemmConfig(128, 256, 128, 4, 8, tma=1, persistent=1, specialized=1)
# Between them they have each matrix instruction, operand order and step that a format may get.
TILES = {
    "floats": {
        "mma": GemmConfig(16, 32, 256, 6, 4, swap=1),
        "mma-unswapped": GEMMS["pointer"],
        "wgmma": GEMMS["tma-persistent"],
        "hopper": GEMMS["overlap"],
        "hopper-swapped": GEMMS["specialized-swap"],
    },
    "fp8_block": {
        "narrow": GemmConfig(16, 64, 128, 3, 2, swap=1),
        "whole-groups": GemmConfig(16, 256, 128, 3, 4, tma=1, swap=1),
        "unswapped": GemmConfig(64, 128, 128, 3, 4, tma=1, persistent=1),
        "hopper": SPECIALIZED_FP8,
        "hopper-overlapped": replace(SPECIALIZED_FP8, overlap=1),
        "hopper-swapped": swapped_fp8_config(16),
    },
    "fp8_channel": {"hopper": replace(WIDE_FP8, overlap=1)},
    "int4": {"short-steps": widening_config(64, 128, 3, 1), "least": widening_config(8, 256, 2)},
}


@pytest.mark.gpu
@pytest.mark.skipif(GPU and not HOPPER, reason="other GPUs have one tile")
@pytest.mark.parametrize(("name", "tile"), [(name, one) for name in TILES for one in TILES[name]])
def test_hoppers_tiles_agree_in_each_gemm(name, tile):
    layer, options = make_layer(name, 500)
    usual, gemm = GemmConfig(16, 128, 128, 3, 4, tma=1, swap=1), TILES[name][tile]
    pairs = {
        "neither": (usual, usual),
        "up": (replace(gemm, overlap=0), usual),
        "down": (usual, gemm),
    }
    digests = {}
    for changed, gemms in pairs.items():
        config = LayerConfig(replace(SCHED, quantize=int(changed == "up")), *gemms).flat()
        out = in_batches(layer, 500, config, **options)
        digests[changed] = hashlib.sha256(out.view(torch.uint8).cpu().numpy()).hexdigest()[:8]
    print("digests", name, tile, digests)
    assert len(set(digests.values())) == 1
