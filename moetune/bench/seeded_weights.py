"""Weights that depend on their names alone, and that load a GPU as a trained model's do.

An engine's own dummy weights are tiny, which sends all tokens to the same few experts.
"""

import zlib

import torch
from torch import Tensor

_FP8_STD = 64.0  # of the stored values, which reach 448
_FP8_ELEMENTS = 2**26  # drawn at a time, as floats first


def seed_parameter(name: str, parameter: Tensor) -> bool:
    """Fill a parameter that has the checkpoint's layout. False if it is of an unknown kind."""
    generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
    values, std = parameter.data, _std(name)
    if values.dtype == torch.float8_e4m3fn:
        for piece in values.view(-1).split(_FP8_ELEMENTS):
            floats = torch.empty_like(piece, dtype=torch.float32)
            piece.copy_(floats.normal_(std=_FP8_STD, generator=generator).clamp_(-448, 448))
    elif values.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return False
    elif "weight_scale" in name:  # they differ, so that reading the wrong one shows
        values.uniform_(0.5 * std / _FP8_STD, 1.5 * std / _FP8_STD, generator=generator)
    elif "norm" in name or "input_scale" in name:
        values.fill_(1)
    elif not name.endswith("_scale"):  # those of the KV cache keep the engine's default
        values.normal_(std=std, generator=generator)
    return True


def _std(name: str) -> float:
    if "embed" in name:
        return 1.0
    # Attention averages a prompt's tokens. At full size it would make them alike in deep layers.
    return 0.002 if "o_proj" in name else 0.02
