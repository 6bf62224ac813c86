"""What every registered weight format must do, and the registry's errors."""

import subprocess
import sys

import pytest
import torch

from moetune.errors import InputError
from moetune.weights import (
    BLOCK64_FP8,
    BLOCK_FP8,
    INT8,
    NVFP4,
    Quantization,
    announced_format,
    dtype_name,
    dtypes,
    register,
    weight_format,
)
from moetune.weights.dense import Dense


@pytest.fixture(params=dtypes())
def weights(request):
    return weight_format(request.param)


@pytest.mark.parametrize("size", [(2, 256, 384), (130, 96)])
def test_dequantize_undoes_quantize_but_for_rounding(weights, size):
    if weights.code and size[-1] % weights.scale_block[1]:
        size = 130, 128  # groups are whole
    floats = torch.randn(size, generator=torch.Generator().manual_seed(0))
    # Sizes that differ from block to block show a scale that is applied to the wrong one.
    floats *= torch.logspace(-1, 1, size[-1]) * torch.logspace(-1, 1, size[-2])[:, None]
    values, scales = weights.quantize(floats)
    assert values.dtype == getattr(torch, weights.storage_dtype)
    assert (scales is not None) == weights.scaled
    back = weights.dequantize(values, scales)
    assert (back.dtype, back.shape) == (torch.float32, floats.shape)
    rounding = 0.25 if weights.bits == 4 else 0.03 if weights in INT8 else weights.tolerance
    assert ((back - floats).norm(dim=-1) / floats.norm(dim=-1)).max() < rounding
    if weights is not NVFP4:  # whose scales are rounded themselves, and may be so again
        torch.testing.assert_close(weights.dequantize(*weights.quantize(back)), back)


def test_zeros_stay_zeros(weights):
    zeros = torch.zeros(1, 128, 128)
    assert weights.dequantize(*weights.quantize(zeros)).equal(zeros)


def test_every_spelling_finds_the_format(weights):
    assert {dtype_name(name.upper()) for name in (weights.name, *weights.aliases)} == {weights.name}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (Quantization("fp8", "fp8", (128, 128)), BLOCK_FP8),
        (Quantization("fp8", "fp8", (128, 128), weights_only=True), None),
        (Quantization("fp8", "fp8", (64, 64)), BLOCK64_FP8),
        (Quantization("fp8", "fp8", (32, 32)), None),
        (Quantization("other", "int8", (128, 128)), None),
        (Quantization(""), None),
    ],
)
def test_which_format_a_quantisation_announces(quantization, expected):
    assert announced_format(quantization) is expected


@pytest.mark.parametrize(("name", "alias"), [("bf16", "new"), ("new", "half"), ("half", "new")])
def test_a_name_or_alias_is_taken_once(name, alias):
    before = dtypes()
    with pytest.raises(InputError, match="already a weight format"):
        register(Dense(name, (alias,), 16, 0.1))
    assert dtypes() == before


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match=f"one of {', '.join(dtypes())}, not 'int3'"):
        weight_format("int3")


def test_formats_and_targets_load_without_torch():
    code = (
        "import sys, moetune.weights, moetune.targets as t\n"
        "[t.get_target(name) for name in t.target_names()]\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
