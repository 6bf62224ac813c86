"""Block scales as an engine loads them when a rank's share cuts through the stored blocks."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def split_scales(
    scales: "Tensor", weights: "Tensor", stored: tuple[int, int], block: tuple[int, int]
) -> "Tensor":
    """The same scales of [E, N, K] weights, repeated for smaller blocks."""
    if block == stored:
        return scales
    split = scales.repeat_interleave(stored[0] // block[0], 1)
    split = split.repeat_interleave(stored[1] // block[1], 2)
    return split[:, : weights.shape[1] // block[0], : weights.shape[2] // block[1]].contiguous()
