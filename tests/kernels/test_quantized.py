"""Per-row FP8 and the 4-bit formats, through the direct and the portable kernels."""

from dataclasses import replace

import pytest
import torch

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels import checks
from moetune.kernels.quantize import quantize
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.weights import CHANNEL_FP8
from tests.kernels.cases import (
    DEVICE,
    GPU,
    HALF,
    HOPPER,
    among_nans,
    layer_config,
    randn,
    shuffled_ids,
    sizes_around_tile_edges,
)
from tests.kernels.quantized import E2M1, FORMATS, KINDS, QuantizedLayer, layer_past_2_31, spread

GEMMS = {
    "pointer": GemmConfig(32, 64, 128, 3, 4),
    "tma-swap": GemmConfig(16, 128, 128, 3, 4, tma=1, swap=1),
    "persistent": GemmConfig(64, 64, 128, 2, 4, tma=1, persistent=1),
    "split": GemmConfig(16, 64, 128, 3, 4, swap=1, splits=2),
    "direct": GemmConfig(1, 32, 256, 1, 4),
}
PATHS = [("pointer", 0), ("tma-swap", 1), ("direct", 0)]


def config(name, inline=0, down=None, scatter=0):
    down = replace(GEMMS[down or name], scatter=scatter)
    return LayerConfig(SchedConfig(64, 128, inline), GEMMS[name], down).flat()


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", GEMMS)
def test_every_format_on_every_kernel_with_biases(dtype, name):
    QuantizedLayer(dtype, 3, 3, 2, 256, 128, biased=True).check(config(name))


@pytest.mark.parametrize("dtype", ["fp8_channel", "int4_g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["pointer", "tma-swap", "split", "direct"])
def test_widths_that_no_tile_divides_read_nothing_beyond_their_rows(dtype, name):
    layer = QuantizedLayer(dtype, 3, 2, 2, *((2880, 2880) if GPU else (160, 96)))
    layer.hidden = among_nans(layer.hidden)
    for one in (layer.up, layer.down):
        stored = one.values.view(torch.uint8)
        padded = stored.new_full([size + 32 for size in stored.shape], 255)  # NaN in FP8
        one.values = padded[16:-16, 16:-16, 16:-16].copy_(stored).view(one.values.dtype)
    layer.check(config(name))


@pytest.mark.parametrize("name", ["tma-swap", "direct"])
def test_per_row_fp8_takes_any_width(name):
    QuantizedLayer("fp8_channel", 5, 3, 2, 63, 33).check(config(name))


@pytest.mark.parametrize("dtype", KINDS)
def test_every_group_size_around_a_tile_edge(dtype):
    sizes = sizes_around_tile_edges(16)
    layer = QuantizedLayer(dtype, sum(sizes), len(sizes), 1, 64, 64, biased=True)
    layer.ids = shuffled_ids(sizes, 1)
    layer.check(config("tma-swap"))


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize(("name", "inline"), PATHS)
def test_dropped_and_repeated_routes_and_an_idle_expert_full_of_nan(dtype, name, inline):
    layer = QuantizedLayer(dtype, 5, 4, 2, 64, 64, biased=True)
    layer.ids = torch.tensor([[0, -1], [4, 1], [-1, -7], [2, 2], [1, 0]], device=DEVICE)
    layer.hidden[2], layer.weights[2], layer.weights[0, 1] = torch.nan, torch.inf, torch.nan
    for one in (layer.up, layer.down):
        for tensor in (one.scale, one.factor, one.bias):
            if tensor is not None:
                tensor[3:].view(torch.uint8).fill_(255)
    assert not layer.check(config(name, inline))[2].any()


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize(("name", "inline"), PATHS)
def test_an_expert_map_a_scale_and_no_gate(dtype, name, inline):
    layer = QuantizedLayer(dtype, 4, 3, 2, 64, 64, gated=False, biased=True)
    expert_map = torch.tensor([2, -1, 0], dtype=torch.int32, device=DEVICE)
    layer.check(config(name, inline), activation="gelu_no_mul", expert_map=expert_map, scale=2.5)


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize(
    "chosen",
    [
        config("direct", down="pointer"),
        config("split", down="direct"),
        config("pointer", scatter=1),
    ],
    ids=["direct-up", "direct-down", "scatter"],
)
def test_mixed_kernels_and_a_scatter(dtype, chosen):
    QuantizedLayer(dtype, 3, 3, 2, 64, 64, biased=True).check(chosen)


@pytest.mark.parametrize("dtype", KINDS)
def test_transposed_weights_and_scales_and_an_empty_batch(dtype):
    layer = QuantizedLayer(dtype, 3, 3, 2, 128, 128)
    for one in (layer.up, layer.down):
        one.values, one.scale = (x.mT.contiguous().mT for x in (one.values, one.scale))
    layer.check(config("tma-swap"))
    assert QuantizedLayer(dtype, 0, 3, 2, 64, 64).run(config("pointer")).shape == (0, 64)


@pytest.mark.skipif(GPU and not HOPPER, reason="the config is legal only on Hopper")
@pytest.mark.parametrize("dtype", ["int4_g32", "int4_g128_zeros", "nvfp4"])
def test_the_hopper_kernels_stand_in_takes_whole_groups(dtype):
    """With inline scheduling there is no tile table, so the portable kernel runs."""
    gemm = GemmConfig(16, 128, 256, 2, 4, tma=1, swap=1, specialized=1)
    chosen = LayerConfig(SchedConfig(64, 128, inline=1), gemm, gemm).flat()
    QuantizedLayer(dtype, 3, 3, 2, 256, 128).check(chosen)


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["pointer", "direct"])
def test_every_fp4_code_and_every_scale_in_reach_is_decoded_exactly(dtype, name):
    """The activation is 1 in one column, so a token's result is one column of the down weights."""
    layer = QuantizedLayer(dtype, 16, 1, 1, 128, 32, gated=False, biased=True)
    stored = torch.arange(128, device=DEVICE).byte()
    if dtype == "mxfp4":
        stored = 114 + stored % 26  # what fp16 can hold
        scales = 2 ** (stored.float() - 127)
    else:
        stored = stored.clamp(max=126)  # 127 is NaN
        scales, layer.down.factor = stored.view(torch.float8_e4m3fn).float(), None
    layer.down.scale.view(torch.uint8)[0] = stored[:, None]
    layer.down.values[0] = torch.arange(16, device=DEVICE) * 17  # column 2c holds the code c
    layer.hidden, layer.weights, layer.down.bias = layer.hidden[:1] * 0, layer.weights[:1], None
    layer.ids, layer.weights[:] = layer.ids[:1], 1
    for code in range(16) if GPU else (1, 3, 7, 8, 13):
        layer.up.bias[0] = torch.arange(32, device=DEVICE) == 2 * code
        out = layer.run(config(name), activation="relu2_no_mul")
        assert out[0].float().equal(scales * E2M1[code])


def test_each_token_gets_the_scale_of_its_own_largest_value():
    x = among_nans((randn(5, 2100, dtype=torch.float32) * spread(5, 1, octaves=8)).to(HALF))
    x[3] = 0
    values, scales = quantize(x, CHANNEL_FP8, checks.current_device())
    largest = x.float().abs().amax(1, keepdim=True)
    torch.testing.assert_close(scales, largest.clamp_min(1e-10) / 448)
    errors = (values.float() * scales - x.float()).norm(dim=1)
    assert (errors <= (0.04 if GPU else 0.1) * x.float().norm(dim=1)).all()


@pytest.mark.parametrize(
    ("dtype", "field", "change", "message"),
    [
        ("mxfp4", "scale", lambda x: None, "4-bit weights need w_down_scale"),
        ("mxfp4", "scale", lambda x: x.float(), "w_down_scale must be torch.uint8"),
        ("mxfp4", "values", lambda x: x.char(), "w_down must be torch.uint8"),
        ("nvfp4", "scale", lambda x: x.view(torch.uint8), "must be torch.float8_e4m3fn"),
        ("nvfp4", "factor", lambda x: x[:1], r"w_down_global_scale must have shape \[3\]"),
        ("int4_g64_zeros", "zero", lambda x: x[..., None], "w_down_zero must have shape"),
        ("int4_g32", "scale", lambda x: x[..., :1], r"must have shape \[3, 64, 2\]"),
        ("fp8_channel", "scale", lambda x: x[:, 0], r"must have shape \[3, 64\]"),
        ("fp8_tensor", "bias", lambda x: x[:, 1:], "w_down_bias must have shape"),
    ],
)
def test_bad_tensors_are_named(dtype, field, change, message):
    layer = QuantizedLayer(dtype, 3, 3, 2, 64, 64, biased=True)
    setattr(layer.down, field, change(getattr(layer.down, field)))
    with pytest.raises(InputError, match=message):
        layer.run(config("pointer"))


def test_what_a_format_cannot_do_is_refused():
    layer = QuantizedLayer("int4_g128_zeros", 3, 3, 2, 128, 128)
    with pytest.raises(IllegalConfigError, match="block_k of 128 or more"):
        layer.run(layer_config("pointer"))
    with pytest.raises(IllegalConfigError, match=r"needs block_n 128|needs a Hopper GPU"):
        layer.run(config("persistent") | {"up_specialized": 1})
    layer.hidden = layer.hidden.float()
    with pytest.raises(InputError, match=r"hidden must be torch\.bfloat16 or torch\.float16"):
        layer.run(config("pointer"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", GEMMS)
def test_a_layer_of_many_waves_repeats_bit_for_bit_in_a_graph(dtype, name):
    layer = QuantizedLayer(dtype, 500, 32, 4, 1024, 512, biased=True)
    first = layer.check(config(name))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.run(config(name))
    graph.replay()
    assert torch.equal(out, first)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp8_channel", "mxfp4"])
def test_the_last_expert_of_weights_past_2_31_elements(dtype):
    layer = layer_past_2_31(dtype)
    for path in PATHS:
        layer.check(config(*path))
