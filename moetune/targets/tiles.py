"""One description of a GEMM's tile, to which a target can map its configs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple, Protocol

from moetune.spec import Config, Device, Shape
from moetune.weights import WeightFormat


class Gemm(StrEnum):
    UP = "up"  # gathers its rows, and may be gated
    DOWN = "down"
    BARE = "bare"  # an up GEMM that neither gathers nor gates


class GemmTile(NamedTuple):
    """How a kernel cuts a GEMM. Switches are 0 or 1."""

    block_m: int  # rows (routes); 1 means that each route streams its own weights
    block_n: int  # weight rows
    block_k: int
    stages: int
    warps: int
    group: int = 1  # row tiles that run together, to share weights in the L2 cache
    splits: int = 1  # programs that share a tile, each with a part of K
    tma: int = 0  # loads go through tensor descriptors
    swap: int = 0  # the weights are on the wide side of the matrix instruction
    persistent: int = 0  # programs loop over tiles
    specialized: int = 0  # there are producer and consumer warps
    overlap: int = 0  # a tile is stored while the next is multiplied
    scatter: int = 0  # rows are added straight into the output
    compact: int = 0  # rows reach the combine in at most three quarters of their bytes
    prefetch: int = 0  # two steps' weights are asked for together
    paced: int = 0  # programs keep in step along K
    merged: int = 0  # the down GEMM runs in the up GEMM's kernel
    held: int = 0  # and its results wait in the L2 cache
    clustered: int = 0  # two multiprocessors, with such a tile each, load its weights once


class GemmKernel(NamedTuple):
    """What a config says of a kernel that multiplies."""

    gemms: tuple[Gemm, ...]  # those that run with this tile
    tile: GemmTile
    smem_bytes: int  # of one program


class HelperKernel(NamedTuple):
    """What it says of any other, such as a scheduler. The cost model leaves these to the trials."""

    settings: tuple[tuple[str, int], ...]


class TileFeatures(ABC):
    """Says how a target's configs cut its GEMMs into tiles."""

    # Targets with the same name here share fitted priors and each other's stored winners.
    # A name that has no fitted priors gets the cost model alone.
    priors: str

    @abstractmethod
    def kernels(
        self, config: Config, device: Device, shape: Shape
    ) -> Mapping[str, GemmKernel | HelperKernel]:
        """By name, the kernels that a whole config sets, or that one part's choice does.

        Raises IllegalConfigError if it is too malformed to tell.
        """


class _Pipeline(Protocol):
    @property
    def block_m(self) -> int: ...
    @property
    def block_n(self) -> int: ...
    @property
    def block_k(self) -> int: ...
    @property
    def stages(self) -> int: ...


def pipeline_bytes(
    tile: _Pipeline, weights: WeightFormat, in_place: bool, scale_bytes: int = 0
) -> int:
    """The shared memory of a tile's operands, and of `scale_bytes` beside each stage's.

    Products that read their operands `in_place`, as Hopper's asynchronous ones do, need a buffer
    for every stage. Otherwise the last stage lies in registers.
    """
    buffers = tile.stages if in_place else max(tile.stages - 1, 1)
    step_bits = tile.block_m * weights.operand_bits + tile.block_n * weights.bits
    stage_bytes = step_bits * tile.block_k // 8
    return buffers * (stage_bytes + scale_bytes)
