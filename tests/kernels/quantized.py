"""Layers in each quantised format, with weights that the tests work out without the product."""

from dataclasses import dataclass

import torch

from moetune.kernels.layer import fused_experts
from moetune.kernels.projection import Extras
from moetune.ops import reference
from moetune.weights import weight_format
from tests.kernels.cases import DEVICE, HALF, layer_inputs, randn

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# "_zeros" has zero points. "_halves" has one scale for the gate half, and another for the up half.
FORMATS = (
    "fp8_channel", "fp8_tensor", "fp8_tensor_halves", "int4_g32", "int4_g64_zeros",
    "int4_g128_zeros", "mxfp4", "nvfp4", "nvfp4_halves",
)  # fmt: skip
# One of each way through the kernels.
KINDS = ("fp8_channel", "int4_g64_zeros", "mxfp4", "nvfp4_halves")


def spread(*shape, octaves=2):
    """Positive factors that differ widely, so that a wrong one shows."""
    return torch.empty(shape, device=DEVICE).uniform_(-octaves, octaves).exp2()


@dataclass
class Projection:
    values: torch.Tensor
    scale: torch.Tensor | None
    floats: torch.Tensor
    zero: torch.Tensor | None = None
    factor: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    @property
    def extras(self):
        return Extras(self.zero, self.factor, self.bias)


def _per_row(factors, rows):
    factors = factors.reshape(len(factors), -1)
    return factors.repeat_interleave(rows // factors.shape[1], 1)[..., None]


def projection(name, experts, rows, columns, halves):
    whole, size = (experts, 2) if halves else (experts,), columns**-0.5
    if name.startswith("fp8"):
        values = (torch.randn(experts, rows, columns, device=DEVICE) * 64).to(torch.float8_e4m3fn)
        scale = spread(*((experts, rows) if "channel" in name else whole)) * size / 64
        return Projection(values, scale, values.float() * _per_row(scale, rows))

    group = int(name.split("_")[1][1:]) if "int4" in name else 32 if name == "mxfp4" else 16
    groups = experts, rows, columns // group
    codes = torch.randint(16, (experts, rows, columns), device=DEVICE)
    values = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    zero = factor = None
    if "int4" in name:
        zero = torch.randint(16, groups, device=DEVICE).byte() if "zeros" in name else None
        numbers = codes - (8 if zero is None else zero.long().repeat_interleave(group, -1))
        scale = (spread(*groups) * size / 8).to(HALF)
        multiplier = scale.float()
    elif name == "mxfp4":
        numbers = torch.tensor(E2M1, device=DEVICE)[codes]
        scale = ((spread(*groups) * size / 4).log2().round() + 127).byte()
        multiplier = 2 ** (scale.float() - 127)
    else:
        numbers = torch.tensor(E2M1, device=DEVICE)[codes]
        scale, factor = (spread(*groups) * 64).to(torch.float8_e4m3fn), spread(*whole) * size / 512
        multiplier = scale.float() * _per_row(factor, rows)
    floats = numbers * multiplier.repeat_interleave(group, -1)
    return Projection(values, scale, floats, zero, factor)


class QuantizedLayer:
    def __init__(self, name, tokens, experts, top_k, hidden, ffn, gated=True, biased=False):
        self.format = weight_format(name.removesuffix("_zeros").removesuffix("_halves"))
        inputs = layer_inputs(tokens, experts, top_k, hidden, ffn, gated=gated)
        self.hidden, w_up, w_down, self.weights, self.ids = inputs
        if self.format.scaled:
            self.up = projection(name, *w_up.shape, halves="halves" in name and gated)
            self.down = projection(name, *w_down.shape, halves=False)
        else:
            self.up, self.down = (Projection(w, None, w.float()) for w in (w_up, w_down))
        if biased:
            self.up.bias, self.down.bias = randn(*w_up.shape[:2]), randn(*w_down.shape[:2])

    def run(self, config, **options):
        up, down = self.up, self.down
        return fused_experts(
            self.hidden, up.values, down.values, self.weights, self.ids, config,
            weights=self.format if self.format.scaled else None,
            w_up_scale=up.scale, w_down_scale=down.scale,
            **{"up_extras": up.extras, "down_extras": down.extras} | options,
        )  # fmt: skip

    def expected(self, **options):
        return reference.fused_experts(
            self.hidden, self.up.floats, self.down.floats, self.weights, self.ids,
            up_bias=self.up.bias, down_bias=self.down.bias, **options,
        )  # fmt: skip

    def assert_right(self, out, widened=False, **options):
        """`widened` says that no activation was rounded to FP8."""
        rounded = self.format.fp8_activations and not widened
        # The interpreter rounds to FP8 less well than a GPU does.
        in_fp8 = self.format.tolerance if DEVICE == "cuda" else 0.25
        limit = in_fp8 if rounded else 2e-2 if torch.bfloat16 == HALF else 3e-3
        assert reference.output_error(out, self.expected(**options)) < limit

    def check(self, config, **options):
        out = self.run(config, **options)
        self.assert_right(out, config["up_block_m"] == config["down_block_m"] == 1, **options)
        return out


def layer_past_2_31(dtype):
    """All routes go to the last of 129 experts, which alone has values."""
    layer = QuantizedLayer(dtype, 5, 1, 1, 4096, 8320)
    expected = layer.expected()
    for one in (layer.up, layer.down):
        for field in ("values", "scale"):
            last = getattr(one, field)
            setattr(one, field, last.new_empty(129, *last.shape[1:]))
            getattr(one, field)[128:] = last
    assert layer.down.values[:128].numel() > 2**31
    layer.ids, layer.expected = layer.ids + 128, lambda: expected
    return layer
