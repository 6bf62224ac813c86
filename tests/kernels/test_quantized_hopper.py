"""Per-row FP8, the 4-bit formats and biases, through the Hopper kernels."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from moetune.kernels.launcher import listing_launches
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig, flatten
from tests.kernels.cases import DEVICE, HOPPER, among_nans, shuffled_ids, sizes_around_tile_edges
from tests.kernels.quantized import E2M1, FORMATS, KINDS, QuantizedLayer, layer_past_2_31

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")]

WIDENING = {
    "least": GemmConfig(8, 128, 256, 2, 4, tma=1, swap=1, persistent=1, specialized=1),
    "short": GemmConfig(16, 128, 256, 2, 4, tma=1, swap=1, specialized=1),
    "ragged": GemmConfig(96, 128, 128, 3, 4, tma=1, swap=1, persistent=1, specialized=1),
    "large": GemmConfig(160, 128, 128, 2, 4, tma=1, swap=1, specialized=1),
}
DIRECT = {
    "direct": GemmConfig(1, 16, 1024, 1, 4, specialized=1),
    "direct-wide": GemmConfig(1, 16, 256, 1, 16, specialized=1),
}
UNWIDENED = {
    "least": GemmConfig(32, 128, 128, 3, 4, tma=1, swap=1, persistent=1, specialized=1),
    "short": GemmConfig(32, 128, 128, 8, 4, tma=1, swap=1, persistent=1, specialized=1),
    "ragged": GemmConfig(96, 256, 128, 3, 8, tma=1, swap=1, persistent=1, specialized=1),
    "large": GemmConfig(160, 256, 128, 4, 8, tma=1, persistent=1, specialized=1, overlap=1),
}


def config(layer, name, scatter=0):
    gemm = (WIDENING | DIRECT if layer.format.code else UNWIDENED)[name]
    if not layer.format.scaled:
        gemm = replace(gemm, block_k=64)
    up = GemmConfig(1, 8, 1024, 1, 2) if gemm.direct else replace(gemm, overlap=0)
    return LayerConfig(SchedConfig(64, 128), up, replace(up, scatter=1) if scatter else gemm).flat()


def hopper_launches(layer, chosen, **options):
    with listing_launches() as launches:
        layer.run(chosen, **options)
    return sum(launch.kernel.is_gluon() for launch in launches)


def check(layer, name, scatter=0, **options):
    chosen = config(layer, name, scatter)
    assert hopper_launches(layer, chosen, **options) == (1 if name in DIRECT else 2)
    return layer.check(chosen, **options)


@pytest.mark.parametrize("dtype", [*FORMATS, "bf16"])
@pytest.mark.parametrize("name", WIDENING)
def test_every_format_at_every_group_size_around_a_tile_edge(dtype, name):
    sizes = sizes_around_tile_edges(WIDENING[name].block_m)
    layer = QuantizedLayer(dtype, sum(sizes), len(sizes), 1, 768, 384, biased=True)
    layer.ids = shuffled_ids(sizes, 1)
    check(layer, name)


@pytest.mark.parametrize("dtype", ["int4_g32", "int4_g64_zeros", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", [*WIDENING, *DIRECT])
def test_widths_that_no_tile_or_step_divides_read_nothing_beyond_their_rows(dtype, name):
    layer = QuantizedLayer(dtype, 70, 3, 2, 2880, 320 if "g64" in dtype else 736, biased=True)
    layer.hidden = among_nans(layer.hidden)
    for one in (layer.up, layer.down):
        padded = one.values.new_full([size + 32 for size in one.values.shape], 255)
        one.values = padded[16:-16, 16:-16, 16:-16].copy_(one.values)
    check(layer, name, activation="swiglu_oai")


@pytest.mark.parametrize("dtype", ["int4_g32", "int4_g128_zeros"])
@pytest.mark.parametrize("tokens", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scales", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["short", "direct"])
def test_int4_takes_other_types_of_tokens_and_scales(dtype, tokens, scales, name):
    layer = QuantizedLayer(dtype, 40, 3, 2, 256, 128)
    layer.hidden = layer.hidden.to(tokens)
    layer.up.scale, layer.down.scale = layer.up.scale.to(scales), layer.down.scale.to(scales)
    check(layer, name)


@pytest.mark.parametrize(("dtype", "tokens"), [("mxfp4", torch.float16), ("fp8_channel", None)])
def test_the_portable_kernel_stands_in_for_fp4_in_fp16_and_for_odd_widths(dtype, tokens):
    layer = QuantizedLayer(dtype, 40, 3, 2, *((128, 128) if tokens else (192, 72)))
    layer.hidden = layer.hidden.to(tokens)
    assert hopper_launches(layer, config(layer, "ragged")) == 0
    layer.check(config(layer, "ragged"))


@pytest.mark.parametrize(
    ("dtype", "name"), [*product(KINDS, ["short"]), *product(KINDS[1:], DIRECT)]
)
def test_dropped_and_repeated_routes_and_an_idle_expert_full_of_nan(dtype, name):
    layer = QuantizedLayer(dtype, 5, 4, 2, 384, 192, biased=True)
    layer.ids = torch.tensor([[0, -1], [4, 1], [-1, -7], [2, 2], [1, 0]], device=DEVICE)
    layer.hidden[2], layer.weights[2], layer.weights[0, 1] = torch.nan, torch.inf, torch.nan
    for one in (layer.up, layer.down):
        for tensor in (one.values, one.scale, one.factor, one.bias):
            if tensor is not None:
                tensor[3:].view(torch.uint8).fill_(255)
    assert not check(layer, name)[2].any()


@pytest.mark.parametrize("dtype", KINDS)
def test_an_expert_map_a_scale_no_gate_and_a_scatter(dtype):
    layer = QuantizedLayer(dtype, 200, 3, 2, 1280, 192, gated=False, biased=True)
    expert_map = torch.tensor([2, -1, 0], dtype=torch.int32, device=DEVICE)
    check(layer, "ragged", 1, activation="gelu_no_mul", expert_map=expert_map, scale=2.5)


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["short", "direct"])
def test_every_pair_of_fp4_codes_is_decoded_exactly_at_every_scale_in_reach(dtype, name):
    """Token t activates column t alone, so its result is that column of the down weights."""
    layer = QuantizedLayer(dtype, 512, 1, 1, 512, 512, gated=False)
    up, down = layer.up, layer.down
    up.factor = down.factor = None
    identity = torch.eye(512, device=DEVICE)
    up.values[0] = (2 * identity[:, 0::2] + 32 * identity[:, 1::2]).byte()  # the code 2 is 1.0
    up.scale.view(torch.uint8).fill_(127 if dtype == "mxfp4" else 0x38)
    stored = torch.arange(512, device=DEVICE)
    if dtype == "mxfp4":
        stored = (33 + stored % 126).byte()
        scales = stored.view(torch.float8_e8m0fnu).float()
    else:
        stored = (stored % 127).byte()  # 127 is NaN
        scales = stored.view(torch.float8_e4m3fn).float()
    down.scale.view(torch.uint8)[0] = stored[:, None]
    pairs = torch.arange(256, device=DEVICE)
    down.values[0] = pairs
    layer.hidden, layer.weights[:] = identity.bfloat16(), 1
    out = layer.run(config(layer, name), activation="relu2_no_mul")
    codes = torch.stack([pairs % 16, pairs // 16], 1).flatten()
    expected = torch.tensor(E2M1, device=DEVICE)[codes, None] * scales
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("name", WIDENING)
def test_a_layer_of_many_waves_repeats_bit_for_bit_in_a_graph(dtype, name):
    layer = QuantizedLayer(dtype, 3000, 64, 4, 2048, 512)
    first = check(layer, name)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.run(config(layer, name))
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, first)


@pytest.mark.parametrize(
    ("dtype", "name"), [("fp8_channel", "short"), ("mxfp4", "short"), ("mxfp4", "direct")]
)
def test_the_last_expert_of_weights_past_2_31_elements(dtype, name):
    check(layer_past_2_31(dtype), name)


@pytest.mark.parametrize("dtype", FORMATS[3:])
@pytest.mark.parametrize("name", DIRECT)
def test_the_direct_kernel_takes_every_4_bit_format_and_more_routes_than_warps(dtype, name):
    check(QuantizedLayer(dtype, 3, 12, 10, 1152, 384, biased=True), name)


@pytest.mark.parametrize("dtype", KINDS[1:])
def test_the_direct_kernel_after_a_tiled_one_with_an_expert_map_and_no_gate(dtype):
    layer = QuantizedLayer(dtype, 9, 3, 2, 1280, 64, gated=False, biased=True)
    expert_map = torch.tensor([2, -1, 0], dtype=torch.int32, device=DEVICE)
    mixed = config(layer, "short") | flatten("down", DIRECT["direct"])
    assert hopper_launches(layer, mixed, activation="gelu_no_mul") == 2
    layer.check(mixed, activation="gelu_no_mul", expert_map=expert_map, scale=2.5)
