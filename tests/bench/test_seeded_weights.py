import pytest
import torch

from moetune.bench.seeded_weights import seed_parameter
from moetune.weights import weight_format


def seeded(name, *size, dtype=torch.float32):
    parameter = torch.full(size, -1.0).to(dtype)
    assert seed_parameter(name, parameter)
    return parameter.float()


def test_weights_depend_on_their_name_alone():
    first, other = (seeded(f"layers.{n}.w13_weight", 64, 64) for n in (0, 1))
    assert torch.equal(first, seeded("layers.0.w13_weight", 64, 64))
    assert not torch.equal(first, other)


def test_fp8_weights_are_as_large_as_16_bit_ones():
    values = seeded("w2_weight", 256, 256, dtype=torch.float8_e4m3fn)
    scales = seeded("w2_weight_scale_inv", 256, 256)
    plain = seeded("w2_weight", 256, 256, dtype=torch.bfloat16)
    assert (values * scales).std().item() == pytest.approx(plain.std().item(), rel=0.1)


@pytest.mark.parametrize(
    ("dtype", "name", "stored", "scale_dtype"),
    [
        ("int4_g32", "w13_weight_packed", torch.int32, torch.bfloat16),
        ("mxfp4", "w13_weight", torch.uint8, torch.uint8),
    ],
)
def test_4_bit_weights_are_as_large_too_and_have_no_drift(dtype, name, stored, scale_dtype):
    values = torch.zeros(256, 256, dtype=torch.uint8)
    scales = torch.zeros(256, 16, dtype=scale_dtype)
    assert seed_parameter(name, values.view(stored))
    assert seed_parameter("w13_weight_scale", scales)
    weights = weight_format(dtype).dequantize(values, scales)
    assert weights.std().item() == pytest.approx(0.02, rel=0.15)
    assert abs(weights.mean()) < weights.std() / 100
    assert len(scales.unique()) > 1


def test_norms_cache_scales_and_packed_weights():
    assert seeded("input_layernorm.weight", 2).tolist() == [1, 1]
    assert seeded("attn.k_scale", 1).tolist() == [-1]
    assert not seed_parameter("qweight", torch.zeros(2, dtype=torch.int32))
