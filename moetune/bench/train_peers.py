"""Other trainable expert layers, called as their users call them. Each import is optional."""

import torch
from torch import Tensor
from torch.nn import functional

from moetune.bench import torch_peers

# What must load for each to run.
MODULES = {"torch": "torch", "sonicmoe": "sonicmoe", "liger": "liger_kernel.ops.fused_moe"}


def torch_layer(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Autograd through torch._grouped_mm, as in transformers and torchtitan."""
    rows, offsets, position = torch_peers.permute(x, ids, len(w_up))
    gate, up = torch_peers.grouped_mm(rows, w_up.mT, offsets[1:]).chunk(2, dim=1)
    results = torch_peers.grouped_mm(functional.silu(gate) * up, w_down.mT, offsets[1:])
    by_token = results.index_select(0, position).view(*ids.shape, -1)
    return (by_token * weights.to(x.dtype)[..., None]).sum(1)


def sonicmoe_layer(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    tokens = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device) // ids.shape[1]
    experts_last = w_up.permute(1, 2, 0), None, w_down.permute(1, 2, 0), None  # with no biases
    results: tuple[Tensor, ...] = moe_general_routing_inputs(
        x, weights.flatten(), tokens, ids.flatten(), *experts_last, len(w_up), 0,
        ActivationType.SWIGLU, concat_layout=True,
    )  # fmt: skip
    return results[0]


def liger_layer(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    out: Tensor = LigerFusedMoEFunction.apply(x, w_up, w_down, ids, weights.to(x.dtype))
    return out


LAYERS = {"torch": torch_layer, "sonicmoe": sonicmoe_layer, "liger": liger_layer}
