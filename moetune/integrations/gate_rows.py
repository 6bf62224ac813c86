"""gpt-oss stores a gate row, then its up row. Our quantised kernels take all gate rows first."""

import torch
from torch import Tensor


def put_gate_rows_first(*alternating: Tensor | None) -> None:
    """Reorder each [E, 2F, ...] in its own memory, an expert at a time."""
    for tensor in alternating:
        for rows in () if tensor is None else tensor.data:
            rows.copy_(torch.cat([rows[0::2], rows[1::2]]))
