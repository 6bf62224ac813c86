"""Compact rows: the combine reads the documented format, and the Hopper GEMMs write it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moetune.kernels import checks
from moetune.kernels.launcher import listing_launches
from moetune.kernels.layer import fused_experts
from moetune.kernels.permute import combine
from moetune.ops import reference
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import SPECIALIZED_FP8
from moetune.targets.native.space import widening_config
from tests.kernels.cases import (
    DEVICE,
    GEMMS,
    HOPPER,
    layer_inputs,
    shuffled_ids,
    sizes_around_tile_edges,
)
from tests.kernels.quantized import QuantizedLayer
from tests.kernels.test_fp8 import fp8_layer

on_hopper = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")]
TILES = {
    "wide": GEMMS["specialized"],
    "overlap": GEMMS["overlap"],
    "swapped": GEMMS["specialized-swap"],
    "paired": GEMMS["paired"],
    "wide-swapped": GemmConfig(64, 256, 64, 4, 8, tma=1, swap=1, persistent=1, specialized=1),
}
QUANTIZED = {
    "fp8_channel": replace(GEMMS["overlap"], block_k=128),
    "mxfp4": widening_config(8, 256, 2),
    "int4_g32": widening_config(96, 128, 3, persistent=1),
}


def scaled_codes(values):
    """The shared exponent of eight floats, and each as a bf16 whose exponent field is at most 7."""
    exponent = max(int(np.frexp(np.abs(values).max())[1]) + 126, 7) if values.any() else 7
    codes = []
    for value in values:
        steps = abs(value) / 2.0 ** (exponent - 127 - 13)  # in the smallest
        field = max(int(steps).bit_length() - 7, 0)
        magnitude = (
            round(steps) if field == 0 else 128 * (field - 1) + int(steps) // 2 ** (field - 1)
        )
        codes.append(int(np.signbit(value)) << 15 | magnitude)
    return exponent, codes


def in_12_bits(exponent, codes):
    """Two words and a tail, by the format's description."""
    words = [0, 0, 0]
    for half, nibble in enumerate((exponent % 16, exponent // 16)):
        last = codes[6 + half]
        spare = last % 32, last // 32 % 32, last >> 15 | nibble << 1
        for index in range(3):
            words[index] |= (codes[2 * index + half] | spare[index] << 10) << 16 * half
    return words


def in_10_bits(exponent, codes):
    words = [0, 0, exponent]
    for pair, half in np.ndindex(4, 2):
        code = codes[2 * pair + half]
        words[pair // 2] |= code % 1024 // 4 << 8 * (2 * half + pair % 2)
        words[2] |= code >> 15 << 8 + 4 * half + pair
    return words


FORMATS = {12: (in_12_bits, np.uint32, np.int32), 10: (in_10_bits, np.uint16, np.int16)}


def encode(rows, bits):
    pack, tail_type, row_type = FORMATS[bits]
    padded = np.pad(rows.double().cpu().numpy(), ((0, 0), (0, -rows.shape[1] % 256)))
    runs = padded.shape[1] // 8
    words = np.zeros((len(rows), 2 * runs), np.uint32)
    tails = np.zeros((len(rows), runs), tail_type)
    for row, section, quarter, thread, half in np.ndindex(len(rows), runs // 16, 2, 4, 2):
        first = 128 * section + 64 * half + 32 * quarter + 2 * thread
        columns = [first + 8 * pair + value for pair in range(4) for value in range(2)]
        *early, tail = pack(*scaled_codes(padded[row, columns]))
        run = 16 * section + 8 * quarter + 2 * thread + half
        words[row, 2 * run : 2 * run + 2] = early
        tails[row, 16 * section + 4 * thread + 2 * quarter + half] = tail
    return torch.from_numpy(np.hstack([words.view(row_type), tails.view(row_type)])).to(DEVICE)


def combined(rows, position, weights, scale=1.0, bits=12):
    out = torch.empty(len(weights), rows.shape[1], device=DEVICE)
    return combine(encode(rows, bits), position, weights, scale, out, checks.tensor_device(out))


def within_a_factor_of_64(*shape):
    signs = torch.randint(2, shape, device=DEVICE) * 2 - 1
    return (signs * torch.empty(shape, device=DEVICE).uniform_(0, 6).exp2()).bfloat16()


@pytest.mark.parametrize("bits", FORMATS)
@pytest.mark.parametrize("width", [128, 200, 1352])
def test_the_combine_reads_values_of_any_size_exactly(width, bits):
    sizes = torch.tensor([-119.0, -40, 0, 3, 120], device=DEVICE).exp2()[:, None]
    shortened = within_a_factor_of_64(5, width).view(torch.int16) & -(2 ** (12 - bits))
    rows = shortened.view(torch.bfloat16).float() * sizes
    position = torch.arange(5, dtype=torch.int32, device=DEVICE).flip(0)
    out = combined(rows, position, torch.ones(5, 1, device=DEVICE), bits=bits)
    assert torch.equal(out, rows.flip(0))


def test_the_combine_weights_sums_and_skips_dropped_routes():
    rows, weights = within_a_factor_of_64(5, 256), torch.rand(2, 3, device=DEVICE)
    position = torch.tensor([4, -1, 0, 2, 1, 3], dtype=torch.int32, device=DEVICE)
    weights[0, 1] = torch.nan
    expected = reference.unpermute(rows, position, weights, 2.5)
    torch.testing.assert_close(combined(rows, position, weights, 2.5), expected.float())


def config(down, compact=1, up=None):
    up = replace(up or down, overlap=0)
    return LayerConfig(SchedConfig(64, 128), up, replace(down, compact=compact)).flat()


def launched(run):
    with listing_launches() as launches:
        run()
    return {launch.kernel.__name__ for launch in launches}


def assert_as_good_as_whole_rows(run, tile):
    """Few values are small enough to be rounded, and those change a sum by one step at most."""
    assert "combine_compact" in launched(lambda: run(config(tile)))
    out, whole = run(config(tile)), run(config(tile, 0))
    assert torch.equal(out, run(config(tile)))
    assert (out == whole).float().mean() > 0.9
    assert reference.output_error(out, whole.float()) < 1e-3


class TestOnHopper:
    pytestmark = on_hopper

    @pytest.mark.parametrize("name", TILES)
    @pytest.mark.parametrize("hidden", [1024, 1344])
    def test_every_group_size_around_a_tile_edge(self, name, hidden):
        sizes = sizes_around_tile_edges(TILES[name].block_m)
        inputs = layer_inputs(sum(sizes) // 3, len(sizes), 3, hidden, 192)
        inputs[4] = shuffled_ids(sizes, 3)
        inputs[4][::7, 1] = -1
        assert_as_good_as_whole_rows(lambda one: fused_experts(*inputs, one), TILES[name])

    @pytest.mark.parametrize("dtype", QUANTIZED)
    def test_quantised_layers_with_biases(self, dtype):
        layer = QuantizedLayer(dtype, 700, 12, 3, 1152, 256, biased=True)
        layer.check(config(QUANTIZED[dtype]))
        assert_as_good_as_whole_rows(layer.run, QUANTIZED[dtype])

    @pytest.mark.parametrize("hidden", [1024, 1152, 1536])
    def test_block_fp8_keeps_five_bits_of_each_mantissa_without_bias(self, hidden):
        """With one route of weight 1, a token's result is its row."""
        inputs, options = fp8_layer(700, 12, 1, hidden, 256)
        inputs[3].fill_(1)
        options["w_down_scale"] *= torch.logspace(-20, 20, 12, device=DEVICE)[:, None, None]
        out, whole = (
            fused_experts(*inputs, config(SPECIALIZED_FP8, compact), **options).double()
            for compact in (1, 0)
        )
        largest = whole.abs().amax(1, keepdim=True)
        assert ((out - whole).abs() <= 2**-6 * whole.abs() + 2**-10 * largest).all()
        assert (out != whole).any()
        assert ((out / largest).abs().sum() / (whole / largest).abs().sum() - 1).abs() < 2e-4

    def test_block_fp8_is_about_as_close_to_the_reference_as_with_whole_rows(self):
        inputs, options = fp8_layer(700, 12, 3, 1024, 256)
        inputs[4][::7, 1] = -1
        expected = reference.fused_experts(*inputs, **options)
        out, again, whole = (
            fused_experts(*inputs, config(SPECIALIZED_FP8, compact), **options)
            for compact in (1, 1, 0)
        )
        assert torch.equal(out, again)
        assert (out - expected).norm() < 1.02 * (whole - expected).norm()

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_block_fp8_keeps_a_value_that_is_not_finite_to_its_own_tokens(self, bad):
        inputs, options = fp8_layer(300, 4, 1, 256, 128)
        options["w_down_scale"][2, 1] = bad
        finite = fused_experts(*inputs, config(SPECIALIZED_FP8), **options).isfinite()
        assert finite[:, :128].all()
        assert torch.equal(finite[:, 128:], (inputs[4] != 2).expand(-1, 128))

    @pytest.mark.parametrize("name", ["wide", "overlap", "swapped"])
    def test_values_are_exact_near_their_largest_neighbour_and_close_below(self, name):
        """Token t activates column t alone, so its result is that column of the down weights."""
        identity = torch.eye(256, device=DEVICE).bfloat16()
        ones, ids = torch.ones(256, 1, device=DEVICE), identity[:, :1].int() * 0

        def through_layer(values):
            tensors = identity, identity[None], values.T.contiguous()[None], ones, ids
            return fused_experts(*tensors, config(TILES[name]), activation="relu2_no_mul").float()

        sizes = torch.linspace(-119, 120, 256, device=DEVICE).round().exp2()[:, None]
        values = (within_a_factor_of_64(256, 256) * sizes).bfloat16()
        assert torch.equal(through_layer(values), values.float())
        values = torch.randn(256, 256, device=DEVICE).bfloat16()
        values[:, ::32], values[5] = 4096, 0
        errors = (through_layer(values) - values.float()).abs()
        assert errors.max() <= 4096 * 2**-14
        assert not errors[5].any()

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_value_that_is_not_finite_reaches_its_own_tokens_alone(self, bad):
        inputs = layer_inputs(300, 4, 1, 256, 128)
        inputs[2][2, 77, 5] = bad
        finite = fused_experts(*inputs, config(TILES["wide"])).isfinite()
        assert torch.equal(finite.all(1), inputs[4][:, 0] != 2)
        assert torch.equal(finite[:, 77], inputs[4][:, 0] != 2)

    def test_fp16_and_batch_invariant_layers_keep_whole_rows(self):
        half, usual = (
            layer_inputs(99, 4, 2, 256, 128, torch.float16),
            layer_inputs(99, 4, 2, 256, 128),
        )
        chosen = config(TILES["wide"])
        assert "combine_rows" in launched(lambda: fused_experts(*half, chosen))
        assert "combine_rows" in launched(
            lambda: fused_experts(*usual, chosen, batch_invariant=True)
        )

    def test_rows_past_2_31_words(self):
        inputs = layer_inputs(2**17, 8, 8, 5632, 64)
        out = fused_experts(*inputs, config(TILES["overlap"]))
        ends = [torch.cat([one[:50], one[-50:]]) for one in (out, inputs[0], *inputs[3:])]
        expected = reference.fused_experts(ends[1], *inputs[1:3], *ends[2:])
        assert reference.output_error(ends[0], expected) < 2e-2
