"""Weights that depend on their names alone, and that load a GPU as a trained model's do.

An engine's own dummy weights are tiny, which sends all tokens to the same few experts.
"""

import math
import zlib

import torch
from torch import Tensor

_FP8_STD = 64.0  # of the stored values, which reach 448
_INT4_STD = 4.2  # of the steps from -7 to 7
_E2M1_STD = 2.9
_E8M0_BIAS = 127
_PIECE_ELEMENTS = 2**26  # drawn at a time, since that takes wider copies


def seed_parameter(name: str, parameter: Tensor) -> bool:
    """Fill a parameter that has the checkpoint's layout. False if it is of an unknown kind."""
    generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
    values, std = parameter.data, _std(name)
    if values.dtype == torch.float8_e4m3fn:
        for piece in values.view(-1).split(_PIECE_ELEMENTS):
            floats = torch.empty_like(piece, dtype=torch.float32)
            piece.copy_(floats.normal_(std=_FP8_STD, generator=generator).clamp_(-448, 448))
    elif values.dtype == torch.int32 and name.endswith("weight_packed"):
        _fill_int4(values, generator)
    elif values.dtype == torch.uint8 and "weight_scale" in name:
        # gpt-oss's experts are wide. At full size, one changed route would change all later ones.
        exponent = round(math.log2(std / _E2M1_STD)) - (2 if "w2_" in name else 0) + _E8M0_BIAS
        values.random_(exponent - 1, exponent + 1, generator=generator)
    elif values.dtype == torch.uint8 and "weight" in name:
        values.random_(256, generator=generator)
    elif values.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return False
    elif "weight_scale" in name:  # they differ, so that reading the wrong one shows
        usual = std / (_FP8_STD if values.dtype == torch.float32 else _INT4_STD)
        values.uniform_(0.5 * usual, 1.5 * usual, generator=generator)
    elif "norm" in name or "input_scale" in name:
        values.fill_(1)
    elif not name.endswith("_scale"):  # those of the KV cache keep the engine's default
        values.normal_(std=std, generator=generator)
    return True


def _fill_int4(words: Tensor, generator: torch.Generator) -> None:
    """The step -8 becomes 0. A mean below zero would grow by layers, until tokens are alike."""
    for piece in words.view(torch.uint8).view(-1).split(_PIECE_ELEMENTS):
        piece.random_(256, generator=generator)
        piece.add_((piece & 0x0F) == 0, alpha=0x08).add_(piece < 0x10, alpha=0x80)


def _std(name: str) -> float:
    if "embed" in name:
        return 1.0
    # Attention averages a prompt's tokens. At full size it would make them alike in deep layers.
    return 0.002 if "o_proj" in name else 0.02
