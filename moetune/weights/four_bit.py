"""What the 4-bit formats share: two weights to a byte, and a scale for each group along a row.

The kernels widen them to the tokens' type, so the activations stay in 16 bits.
"""

from typing import TYPE_CHECKING

from moetune.weights.base import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor


class FourBit(WeightFormat):
    bits = 4
    storage_dtype = "uint8"
    token_dtype = "bfloat16"
    # Against the dequantised weights. Widening rounds each of them once more than bf16's layer.
    tolerance = 2e-2

    def __init__(self, name: str, group: int) -> None:
        self.name, self.group, self.scale_block = name, group, (1, group)

    def _grouped(self, weights: "Tensor") -> "Tensor":
        """[..., N, K] as [..., N, K / group, group]."""
        return weights.reshape(*weights.shape[:-1], -1, self.group)


def pack_nibbles(codes: "Tensor") -> "Tensor":
    """Codes from 0 to 15, [..., K], as bytes [..., K / 2]. The even column is the low nibble."""
    codes = codes.byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: "Tensor") -> "Tensor":
    import torch

    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
