import pytest
import torch

from moetune.targets.engine.fp8_scales import split_scales
from moetune.weights import BLOCK_FP8


@pytest.mark.parametrize("block", [(64, 64), (32, 32), (64, 128), (128, 64)])
def test_split_scales_stand_for_the_same_weights(block):
    size = [256 if side == 128 else 192 for side in block]
    floats = torch.randn(2, *size, generator=torch.Generator().manual_seed(0))
    values, scales = BLOCK_FP8.quantize(floats)
    split = split_scales(scales, values, (128, 128), block)
    spread = split.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    assert torch.equal(values.float() * spread, BLOCK_FP8.dequantize(values, scales))
