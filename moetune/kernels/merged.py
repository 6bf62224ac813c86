"""Launches the Hopper kernel that runs both GEMMs of a layer."""

from torch import Tensor

from moetune.kernels import cache, checks
from moetune.kernels.addressing import describe_all_rows
from moetune.kernels.call import LayerCall
from moetune.kernels.launcher import launch
from moetune.kernels.triton_api import hopper_kernel, merged_kernel
from moetune.targets.native.config import GemmConfig
from moetune.targets.native.resources import programs_per_sm, specialized_registers


def _weight_arguments(weights: Tensor, tile: GemmConfig) -> tuple[object, ...]:
    describe = hopper_kernel(weights.element_size())[1]
    described = describe_all_rows(describe, weights, [tile.block_n // 2, tile.block_k])
    return *described, *((weights, weights.stride(1)) if tile.prefetch else (None, None))


def launch_merged(
    call: LayerCall, order: Tensor, tiles: Tensor, results: Tensor, tile: GemmConfig
) -> None:
    """Fill `results` with a row for each route. `tile` is from `merged_tile`."""
    hidden, device = call.hidden, call.device
    activated = hidden.new_empty((len(results), call.ffn))
    held_rows = cache.rows_in_flight([activated, results] if tile.held else [activated], device)
    launch(
        merged_kernel(), device.sm_count * programs_per_sm(tile, device, call.weights),
        hidden, hidden.stride(0), activated, results, order, tiles, held_rows,
        *_weight_arguments(call.w_up, tile), *_weight_arguments(call.w_down, tile),
        H=hidden.shape[1], F=call.ffn, TOP_K=call.routes.ids.shape[1],
        ACTIVATION=call.activation, GATED=call.gated, EVICTION="evict_last" if tile.held else "",
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, STAGES=tile.stages, SWAP=bool(tile.swap),
        num_warps=tile.warps, maxnreg=specialized_registers(tile),
        **checks.dependent_launch(device),
    )  # fmt: skip
