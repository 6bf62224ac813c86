"""`moetune.Experts` as a module: its configs, torch's machinery, and its errors."""

from dataclasses import replace

import pytest
import torch

import moetune
from moetune.errors import InputError
from moetune.spec import Shape
from moetune.targets.native.config import all_fields
from tests.kernels.cases import DTYPE_NAMES, HALF
from tests.kernels.quantized import FORMATS, QuantizedLayer
from tests.runtime.layers import config, entry, write


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def arguments(layer):
    found = {"dtype": layer.format.name, "w_gate_up": layer.up.values, "w_down": layer.down.values}
    for side, one in (("gate_up", layer.up), ("down", layer.down)):
        parts = {"scale": one.scale, "zero": one.zero, "global_scale": one.factor, "bias": one.bias}
        found |= {f"{side}_{name}": tensor for name, tensor in parts.items()}
    return found


def build(dtype="int4_g64_zeros", tokens=5, sizes=(64, 64), **options):
    layer = QuantizedLayer(dtype, tokens, 4, 2, *sizes, biased=True)
    inputs = layer.hidden, layer.weights, layer.ids
    return layer, moetune.Experts(**arguments(layer), **options), inputs


@pytest.mark.parametrize("dtype", [*FORMATS, DTYPE_NAMES[HALF]])
def test_every_format_runs_untuned_on_the_tensors_that_it_was_given(dtype):
    layer, experts, inputs = build(dtype, sizes=(128, 128), activation="swiglu_oai")
    layer.assert_right(experts(*inputs, scale=2.0), activation="swiglu_oai", scale=2.0)
    given = {one.data_ptr() for one in arguments(layer).values() if torch.is_tensor(one)}
    assert {one.data_ptr() for one in experts.state_dict().values()} == given


def test_each_format_gets_its_own_row_and_a_clamped_gate_that_of_silu(tmp_path, launched):
    shape = Shape(4, 2, 64, 64, "mxfp4")
    rows = {"mxfp4": config(2), "int4_g32": config(3), "nvfp4": config(4)}
    entries = [entry(5, row, replace(shape, dtype=dtype)) for dtype, row in rows.items()]
    moetune.configure(write(tmp_path / "table.json", *entries))
    for dtype in rows:
        _, experts, inputs = build(dtype, activation="swiglu_oai")
        experts(*inputs)
    assert list(map(all_fields, launched)) == list(rows.values())


def test_it_writes_over_its_input_if_asked_and_warms_up():
    layer, experts, inputs = build()
    experts.warmup(2, range(1, 9), hidden_dtype=HALF)
    hidden = layer.hidden.clone()
    assert experts(hidden, *inputs[1:], out=hidden) is hidden
    layer.assert_right(hidden)


def test_it_compiles_whole_and_passes_opcheck():
    _, experts, inputs = build("nvfp4_halves", limit=1.0)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    assert torch.compile(experts, fullgraph=True, backend=backend)(*inputs).equal(experts(*inputs))
    assert "moetune.experts" in graphs[0].code
    # opcheck compares its arguments, which torch cannot do in FP8.
    _, experts, inputs = build()
    options = "int4_g64", "silu", None, False, None, 1.0, None, None
    torch.library.opcheck(torch.ops.moetune.experts, (*inputs, *experts._tensors(), *options))


def test_a_gradient_is_refused_by_name():
    _, experts, (hidden, *routes) = build()
    with pytest.raises(
        NotImplementedError, match=r"moetune\.experts has no gradient with quantised"
    ):
        experts(hidden.requires_grad_(), *routes).sum().backward()


@pytest.mark.parametrize("dtype", ["fp8_channel", "nvfp4"])
def test_casting_a_model_leaves_quantised_experts_as_they_are(dtype):
    _, experts, inputs = build(dtype)
    before = experts(*inputs)
    assert torch.nn.Sequential(experts).half()[0](*inputs).equal(before)
    assert {one.device.type for one in experts.to("meta", torch.float16).buffers()} == {"meta"}
    assert experts.down_scale.dtype != torch.float16


def test_floats_are_cast_with_their_model():
    layer, experts, (hidden, *routes) = build(DTYPE_NAMES[HALF])
    assert experts.float().dtype == "fp32"
    layer.assert_right(experts(hidden.float(), *routes))


@pytest.mark.parametrize(
    ("dtype", "changes", "message"),
    [
        ("mxfp4", {"dtype": "int3"}, "dtype must be one of .*nvfp4"),
        ("mxfp4", {"dtype": "int4_g32"}, "gate_up_scale must be torch.bfloat16"),
        ("mxfp4", {"dtype": "fp8_channel"}, "w_down must be torch.float8_e4m3fn"),
        ("mxfp4", {"down_scale": None}, "need down_scale"),
        ("mxfp4", {"activation": "gelu_no_mul"}, r"w_gate_up must have shape \[4, 64, 32\]"),
        ("mxfp4", {"activation": "mish"}, "swiglu_oai"),
        ("mxfp4", {"limit": -1}, "limit must be above 0"),
        ("mxfp4", {"down_zero": torch.zeros(1)}, "mxfp4 has no zero points"),
        ("mxfp4", {"down_global_scale": torch.zeros(4)}, "is for nvfp4"),
        ("int4_g32", {"dtype": "int4_g128"}, "sizes that 128 divides"),
        ("int4_g32", {"w_down": [1]}, "w_down must be a tensor"),
    ],
)
def test_what_does_not_fit_the_format_is_refused_when_it_is_built(dtype, changes, message):
    with pytest.raises(InputError, match=message):
        moetune.Experts(**arguments(QuantizedLayer(dtype, 1, 4, 2, 64, 64)) | changes)
