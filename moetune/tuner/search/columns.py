"""Many choices for one kernel as columns of numbers, so that all are ranked at once."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Shape
from moetune.targets.tiles import Gemm, GemmKernel, GemmTile, HelperKernel, TileFeatures

Floats = NDArray[np.float64]
Kernel = GemmKernel | HelperKernel

_MAX_SIZE = 2**20


def combine(weights: Floats, rows: Floats) -> Floats:
    """`weights @ rows` on one thread: BLAS's threads stall while compilers fill every core."""
    combined: Floats = np.einsum("...i,ij->...j", weights, rows)
    return combined


@lru_cache(maxsize=16384)  # token counts share most of their choices
def kernels_of(
    features: TileFeatures, config: Config, device: Device, shape: Shape
) -> Mapping[str, Kernel]:
    """As `TileFeatures.kernels`. It also refuses sizes that the cost model cannot divide by."""
    kernels = features.kernels(config, device, shape)
    for tile in (kernel.tile for kernel in kernels.values() if isinstance(kernel, GemmKernel)):
        sizes = tile.block_m, tile.block_n, tile.block_k, tile.stages, tile.warps, tile.splits
        if min(sizes) < 1 or max(map(abs, tile)) > _MAX_SIZE:
            raise IllegalConfigError(f"a tile's sizes must be from 1 to {_MAX_SIZE:,}, not {tile}")
    return kernels or {"unknown": HelperKernel(())}


class KernelColumns:
    """`settings` has a column for each field of a `GemmTile`, or for each of a helper's own."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.size = len(kernels)
        tiled = [kernel for kernel in kernels if isinstance(kernel, GemmKernel)]
        helpers = [dict(kernel.settings) for kernel in kernels if isinstance(kernel, HelperKernel)]
        self.gemms: tuple[Gemm, ...] = tiled[0].gemms if tiled else ()
        self.smem_bytes = np.array([kernel.smem_bytes for kernel in tiled], dtype=float)
        names = GemmTile._fields if tiled else tuple(helpers[0])
        rows: list[Sequence[int]] = [kernel.tile for kernel in tiled]
        rows += [[helper.get(name, 0) for name in names] for helper in helpers]
        columns = np.array(rows, dtype=float).T.copy()
        self.settings: dict[str, Floats] = dict(zip(names, columns, strict=True))

    def __getitem__(self, name: str) -> Floats:
        return self.settings[name]
