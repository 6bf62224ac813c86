"""What the ops that multiply do under torch.autocast."""

from typing import Any

import torch
from torch import Tensor


def autocast(args: tuple[Any, ...], factors: tuple[int, ...]) -> tuple[Any, ...]:
    """The arguments, with the tensors at `factors` in one 16-bit type.

    The last of these is a weight. Its type stays unless it is fp32, since a cast copies it.
    """
    found = [getattr(args[index], "dtype", None) for index in factors]
    if found[0] != torch.float32 and found.count(found[0]) == len(found):
        return args
    tensors = [args[index] for index in factors]
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return args  # the op will name the fault
    place, dtype = tensors[0].device.type, tensors[-1].dtype
    if place not in ("cuda", "cpu") or not torch.is_autocast_enabled(place):
        return args
    if dtype == torch.float32:
        dtype = torch.get_autocast_dtype(place)
    elif dtype not in (torch.bfloat16, torch.float16):
        # Quantised weights stay as they are, and take tokens of either 16-bit type.
        if tensors[0].dtype != torch.float32:
            return args
        dtype, factors = torch.get_autocast_dtype(place), factors[:1]
    return tuple(x.to(dtype) if index in factors else x for index, x in enumerate(args))
