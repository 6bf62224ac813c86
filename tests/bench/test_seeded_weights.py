import pytest
import torch

from moetune.bench.seeded_weights import seed_parameter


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


def test_norms_cache_scales_and_packed_weights():
    assert seeded("input_layernorm.weight", 2).tolist() == [1, 1]
    assert seeded("attn.k_scale", 1).tolist() == [-1]
    assert not seed_parameter("qweight", torch.zeros(2, dtype=torch.int32))
