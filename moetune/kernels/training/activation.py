"""Launches a GEMM on gathered tokens together with the activation, in either direction.

On Hopper's large tiles that is one kernel. Elsewhere the product is stored, and a second follows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.addressing import as_stored, describe_all_rows
from moetune.kernels.gemm import Gemm, launch_gemm, launch_whole
from moetune.kernels.jit.training.activation_rows import (
    DOT_COLUMNS,
    activate_rows,
    activation_gradient,
)
from moetune.kernels.launcher import launch
from moetune.kernels.schedule import max_tiles
from moetune.kernels.triton_api import hopper_descriptor
from moetune.spec import Device
from moetune.spec.sizes import cdiv, power_of_two
from moetune.targets.native.backward_config import can_fuse
from moetune.targets.native.config import GemmConfig
from moetune.targets.native.resources import programs_per_sm, specialized_registers

_PROGRAM_VALUES = 1024  # 16 bytes for each thread of four warps


class Activation(NamedTuple):
    name: str  # as jit/activation.py takes it
    gated: bool = True
    interleaved: bool = False


class RowGradients(NamedTuple):
    """What `activation_gradient` writes, where it is wanted."""

    z_grad: Tensor | None
    weighted: Tensor | None = None
    dots: Tensor | None = None


class RowWeights(NamedTuple):
    order: Tensor | None = None  # each row's route
    weights: Tensor | None = None  # each route's
    scale: float = 1.0


def _block(ffn: int) -> int:
    return min(power_of_two(ffn), int(DOT_COLUMNS.value))


def new_dots(rows: int, ffn: int, like: Tensor) -> Tensor:
    return like.new_empty((rows, cdiv(ffn, _block(ffn))), dtype=torch.float32)


def _launch_rows(
    kernel: Any, size: torch.Size, activation: Activation, device: Device, *arguments: Any
) -> None:
    rows, ffn = size
    block = _block(ffn)
    launch(
        kernel, cdiv(rows, _PROGRAM_VALUES // block) * cdiv(ffn, block), *arguments, rows,
        F=ffn, ACTIVATION=activation.name, GATED=activation.gated,
        INTERLEAVED=activation.interleaved, ROWS=_PROGRAM_VALUES // block, BLOCK=block,
        **checks.dependent_launch(device),
    )  # fmt: skip


def _launch_fused(
    gemm: Gemm, config: GemmConfig, device: Device, name: str, z: Tensor, *others: Any
) -> None:
    from moetune.kernels.jit.training.fused_gemm import fused_gemm

    b, (rows, ffn) = as_stored(gemm.b), (len(z), z.shape[1] // 2)
    n, k = config.block_n, config.block_k
    block = [n // 2, k] if gemm.gated else [k, n]
    weights, expert_rows = describe_all_rows(hopper_descriptor, b, block)
    tiles = max_tiles(rows, len(b), config.block_m) * cdiv(ffn, config.width(gemm.gated))
    launch(
        fused_gemm, min(tiles, device.sm_count * programs_per_sm(config, device)),
        gemm.a, weights, z, *others, gemm.tiles, gemm.order, gemm.a.stride(0), expert_rows,
        F=ffn, K=gemm.b.shape[2], TOP_K=gemm.top_k, ACTIVATION=name,
        BLOCK_M=config.block_m, BLOCK_N=n, STAGES=config.stages,
        num_warps=config.warps, maxnreg=specialized_registers(config),
        **checks.dependent_launch(device),
    )  # fmt: skip


def launch_up_keeping(z: Tensor, gemm: Gemm, config: GemmConfig, device: Device) -> None:
    """The layer's up GEMM, which also writes its pre-activation into `z`."""
    has_form = gemm.gated and gemm.extras.bias is None
    if can_fuse(config) and has_form and gemm.c.shape[1] % config.width(True) == 0:
        _launch_fused(gemm, config, device, gemm.activation, z, gemm.c, None, None, None, None)
        return
    activation = Activation(gemm.activation, gemm.gated, gemm.extras.interleaved)
    extras = gemm.extras._replace(interleaved=False)
    launch_whole(gemm._replace(c=z, activation="none", gated=False, extras=extras), config, device)
    table = gemm.tiles if isinstance(gemm.tiles, Tensor) else None
    _launch_rows(activate_rows, gemm.c.shape, activation, device, z, gemm.c, table)


def launch_activation_gradient(
    grad: Tensor,
    z: Tensor,
    into: RowGradients,
    activation: Activation,
    device: Device,
    routing: RowWeights = RowWeights(),  # noqa: B008 (a tuple)
    tiles: Tensor | None = None,
) -> None:
    """`grad` and `z` are contiguous."""
    _launch_rows(
        activation_gradient, grad.shape, activation, device, grad, z, *into, *routing, tiles
    )


def launch_through_activation(
    gemm: Gemm,
    config: GemmConfig,
    fuse: bool,
    z: Tensor,
    into: RowGradients,
    activation: Activation,
    routing: RowWeights,
    device: Device,
) -> None:
    """Multiply the output's gradient by the down weights, and go on to the gradient of `z`.

    Of `gemm.c` only the shape counts. `config` must be runnable.
    """
    assert isinstance(gemm.tiles, Tensor)
    size = gemm.c.shape
    has_form = activation.gated and not activation.interleaved and gemm.b.stride(2) != 1
    if fuse and can_fuse(config) and has_form and size[1] % 16 == 0:
        _launch_fused(
            gemm, config, device, activation.name, z,
            into.weighted, into.z_grad, into.dots, routing.weights, routing.scale,
        )  # fmt: skip
        return
    grad = z.new_empty(size)
    launch_gemm(gemm._replace(c=grad), config, device)
    launch_activation_gradient(grad, z, into, activation, device, routing, gemm.tiles)
