"""The scheduler: sorts routes by expert and cuts the rows into tiles, with no host sync."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels import cache, checks
from moetune.kernels.jit import schedule as jit
from moetune.kernels.jit.tiles import PENDING_ROWS, TILE_FIELDS
from moetune.kernels.launcher import launch
from moetune.spec import MAX_EXPERTS, Device, check_size
from moetune.spec.sizes import cdiv, power_of_two
from moetune.targets.native.config import GemmConfig, SchedConfig
from moetune.targets.native.limits import UNCOUNTED_ROUTES
from moetune.weights import WeightFormat

_MAX_CHUNKS = 64
_BLOCKS_PER_WRITER = 8  # of routes, for each program that writes a tile table
_LIST_BLOCK = 16
_THREADS_PER_GROUP = 4  # of values that share a scale


class Routes(NamedTuple):
    """Which expert each of the T * top_k routes goes to."""

    ids: Tensor  # contiguous
    experts: int
    expert_map: Tensor | None

    @classmethod
    def checked(
        cls, hidden: Tensor, topk_ids: Tensor, experts: int, expert_map: Tensor | None
    ) -> "Routes":
        check_size("the number of experts", experts, MAX_EXPERTS)
        checks.check_tensor("topk_ids", topk_ids, (hidden.shape[0], None), checks.INDICES, hidden)
        checks.check_rows("routes", topk_ids.numel())
        if expert_map is not None:
            checks.check_tensor("expert_map", expert_map, (None,), checks.INDICES, hidden)
            expert_map = expert_map.contiguous()
        return cls(topk_ids.contiguous(), experts, expert_map)

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, int]:
        """What the device function `load_experts` takes."""
        return self.ids, self.expert_map, 0 if self.expert_map is None else self.expert_map.numel()


class Tiling(NamedTuple):
    """Room for one GEMM's tile table, and how the scheduler is to cut the rows."""

    table: Tensor
    block_m: int
    granule: int


class Tilings(NamedTuple):
    """What the scheduler writes for a layer's GEMMs."""

    order: Tensor  # each row's route
    up: Tiling
    down: Tiling


def max_tiles(rows: int, experts: int, block_m: int) -> int:
    """The most tiles that any routing of these rows can need."""
    return min(rows, rows // block_m + experts)


def new_tiling(
    rows: int,
    experts: int,
    config: GemmConfig,
    weights: WeightFormat,
    like: Tensor,
    ragged: bool = False,
) -> Tiling:
    """A table serves one launch only: the Hopper kernel uses up the counter in it."""
    size = (1 + max_tiles(rows, experts, config.block_m)) * TILE_FIELDS.value
    table = torch.empty(size, dtype=torch.int32, device=like.device)
    return Tiling(table, config.block_m, config.granule(weights, ragged))


def new_pending(rows: int, like: Tensor) -> Tensor:
    """Room for the counters of jit/progress.py."""
    return torch.empty(cdiv(rows, PENDING_ROWS.value), dtype=torch.int32, device=like.device)


def bins(experts: int) -> int:
    return max(32, power_of_two(experts))


def sort_routes(
    routes: Routes,
    position: Tensor,
    config: SchedConfig,
    device: Device,
    *,
    tilings: Tilings | None = None,
    totals: tuple[Tensor, Tensor, Tensor] | None = None,
    pinned: cache.Pinned = cache.NOTHING,
    destinations: tuple[Tensor, float | None, Tensor] | None = None,
    quantized: tuple[Tensor, Tensor, Tensor] | None = None,
    pending: tuple[Tensor, int] | None = None,
) -> None:
    """Fill `position`, and any `tilings` and `totals` (each expert's start, size and offset).

    Args:
        destinations: the routing weights, their factor, and room for rows' tokens and weights.
        quantized: the tokens, and room for their FP8 values and scales.
        pending: from `new_pending`, and the parts in which the up GEMM stores a row.
    """
    count = routes.ids.numel()
    shared = {"E": routes.experts, "BINS": bins(routes.experts), **checks.dependent_launch(device)}
    if count <= UNCOUNTED_ROUTES:
        counts, chunk, chunks = position, UNCOUNTED_ROUTES, 0
    else:
        chunk = max(1024, power_of_two(cdiv(count, _MAX_CHUNKS)))
        chunks = cdiv(count, chunk)
        counts = position.new_empty(chunks * shared["BINS"])
        launch(
            jit.count_routes, chunks, *routes.arguments, counts, count, chunk, num_warps=8, **shared
        )
    programs, per_row, groups, side = cdiv(count, config.block), 0, 0, 0
    tables: tuple[object, ...] = (None, None, 0, 0, None, 0, 0, None)
    if tilings is not None:
        writers = cdiv(programs, _BLOCKS_PER_WRITER) if config.apart else 0
        tables = (tilings.order, *tilings.up, *tilings.down, writers or None)
        programs += 2 * writers
    weights, scale, into = destinations or (None, None, None)
    tokens: tuple[object, ...] = (None, 0, 0, None, None)
    if quantized is not None:
        hidden, values, scales = quantized
        tokens = (hidden, hidden.stride(0), scales.numel(), values, scales)
        per_row, groups = scales.shape[1], config.threads // _THREADS_PER_GROUP
        side = hidden.shape[1] // per_row
        programs += cdiv(scales.numel(), groups)
    launch(
        jit.sort_routes, programs,
        *routes.arguments, counts, count, chunk, chunks, position, *tables,
        *(totals or (None, None, None)), *pinned,
        weights, scale, routes.ids.shape[1], into, *tokens, *(pending or (None, None)),
        BLOCK=config.block, RAGGED=bool(config.ragged), PER_ROW=per_row, GROUPS=groups, SIDE=side,
        num_warps=config.threads // device.warp_size, **shared,
    )  # fmt: skip


def schedule_tiles(offsets: Tensor, rows: int, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut each expert's rows into tiles of block_m.

    Args:
        offsets: [E + 1], each expert's first row and then the total, as `permute` returns them.
        rows: an upper bound of that total, known on the host: T * top_k.

    Returns:
        Each tile's expert and its first row within that expert, both [rows // block_m + E] with
        -1 and 0 in unused entries, and the number of tiles, [1]. All int32.
    """
    checks.check_tensor("offsets", offsets, (None,), checks.INDICES)
    checks.tensor_device(offsets)
    experts = offsets.numel() - 1
    check_size("the number of experts", experts, MAX_EXPERTS)
    check_size("block_m", block_m, checks.MAX_ROWS)
    if rows != 0:
        check_size("rows", rows, checks.MAX_ROWS)
    size = rows // block_m + experts
    tile_experts, tile_rows, total = (
        torch.empty(n, dtype=torch.int32, device=offsets.device) for n in (size, size, 1)
    )
    with checks.on_device_of(offsets):
        launch(
            jit.list_tiles, cdiv(size, _LIST_BLOCK),
            offsets.contiguous(), rows, block_m, tile_experts, tile_rows, total, size,
            E=experts, BINS=bins(experts), BLOCK=_LIST_BLOCK,
        )  # fmt: skip
    return tile_experts, tile_rows, total
