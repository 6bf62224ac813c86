"""What the rows of vLLM's and SGLang's tables share: their fields, limits and candidates.

One row configures both GEMMs of the layer. The two engines' kernels have a common ancestor, so the
same limits hold for both.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple, cast

from moetune.errors import IllegalConfigError
from moetune.spec import FP8_BLOCK, Config, Device, Shape, Value
from moetune.targets.engine.formats import group_size, is_fp8
from moetune.targets.tiles import pipeline_bytes

FIELDS = (
    "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages",
)  # fmt: skip
_RANGES = {
    "BLOCK_SIZE_M": (1, 1024),
    "BLOCK_SIZE_N": (8, 1024),
    "BLOCK_SIZE_K": (16, 1024),
    "GROUP_SIZE_M": (1, 1024),
    "num_warps": (1, 32),
    "num_stages": (1, 16),
    "num_ctas": (1, 1),
    "SPLIT_K": (1, 1024),
    "waves_per_eu": (0, 16),
    "matrix_instr_nonkdim": (0, 32),
    "kpack": (1, 2),
}
WHOLE_NUMBER_FIELDS = tuple(_RANGES)
# Every known field, by its name in lower case. The kernels take no other spelling.
SPELLINGS = {name.lower(): name for name in (*_RANGES, "USE_TMA", "grf_mode")}
# What vLLM's kernel for groups takes if a row leaves these out, unless a GEMM has a single row.
GROUPED_TILE = {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32}
_POWERS_OF_TWO = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps")
_AMD_FIELDS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_WGMMA_ROWS = 64
_MAX_THREADS = 1024
_MAX_ACCUMULATORS = 128  # per thread, of 255 registers
_MAX_WIDENED = 32  # weights per thread and step: each has its own address, and 64 spill on sm_90


class Tile(NamedTuple):
    """The values of `FIELDS`."""

    block_m: int
    block_n: int
    block_k: int
    group_m: int
    warps: int
    stages: int

    @classmethod
    def of(cls, row: Mapping[str, Value], device: Device) -> "Tile":
        """A well-formed row's tile, with Triton's defaults for what it leaves out."""
        whole = {"num_warps": 4, "num_stages": 2 if is_amd(device) else 3, **row}
        return cls(*(cast(int, whole[name]) for name in FIELDS))

    def config(self) -> Config:
        return Config(dict(zip(FIELDS, self, strict=True)))


def is_amd(device: Device) -> bool:
    return device.arch.startswith("gfx")


def _multiplies_bytes(shape: Shape) -> bool:
    return shape.weights.operand_bits == 8


def check_fields(row: Mapping[str, Value], device: Device, extra: Collection[str] = ()) -> None:
    """Refuse a row that the engine would load, and then fail on at its first launch."""
    allowed = {*FIELDS, "USE_TMA", "num_ctas", *extra, *(() if device.capability else _AMD_FIELDS)}
    if unknown := sorted(set(row) - allowed):
        raise IllegalConfigError(f"the kernel takes no {unknown[0]!r} on {device.name}")
    if missing := [name for name in FIELDS[:4] if name not in row]:
        raise IllegalConfigError(f"the config lacks {', '.join(missing)}")
    for name, value in row.items():
        if name == "USE_TMA":
            if value not in (False, True):
                raise IllegalConfigError(f"USE_TMA must be true or false, not {value!r}")
            continue
        low, high = _RANGES[name]
        if isinstance(value, bool | str) or not low <= value <= high:
            raise IllegalConfigError(f"{name} must be from {low} to {high}, not {value!r}")
        if name in _POWERS_OF_TWO and value & (value - 1):
            raise IllegalConfigError(f"{name} must be a power of two, not {value}")


def smem_bytes(tile: Tile, device: Device, shape: Shape) -> int:
    """The least shared memory that Triton gives the operands. The epilogue may need more."""
    rows = tile.block_m
    if is_fp8(shape) and device.capability == 90:
        rows = max(rows, tile.block_n)  # both engines swap a short tile's operands there
    in_place = device.capability in range(90, 120) and rows >= _WGMMA_ROWS and tile.warps >= 4
    return pipeline_bytes(tile, shape.weights, in_place)


def check_tile(tile: Tile, device: Device, shape: Shape) -> None:
    """Refuse a tile that the device cannot run."""
    if _multiplies_bytes(shape) and tile.block_k < 32:
        raise IllegalConfigError("BLOCK_SIZE_K must be at least 32 for FP8 and int8 activations")
    if tile.warps * (64 if is_amd(device) else 32) > _MAX_THREADS:
        raise IllegalConfigError(f"{tile.warps} warps are more than a block of {device.name} holds")
    if (needed := smem_bytes(tile, device, shape)) > device.smem_bytes:
        raise IllegalConfigError(
            f"the tiles need {needed:,} bytes of shared memory, "
            f"and {device.name} has {device.smem_bytes:,}"
        )


def shrink_to_fit(tile: Tile, device: Device, shape: Shape) -> Tile:
    """The tile itself if the device can run it, else one with fewer stages or a shorter step."""
    while smem_bytes(tile, device, shape) > device.smem_bytes and tile.stages > 2:
        tile = tile._replace(stages=tile.stages - 1)
    while smem_bytes(tile, device, shape) > device.smem_bytes and tile.block_k > 32:
        tile = tile._replace(block_k=tile.block_k // 2)
    return tile


def candidates(
    device: Device, shape: Shape, max_block_m: int, fp8_block: int = FP8_BLOCK
) -> Iterator[Tile]:
    """The grid that the engines' own scripts search, less what cannot run or cannot win."""
    # Block FP8 holds each step's product before scaling it, and int8 before making it a float.
    holds_product = shape.weights.activation_group or (
        _multiplies_bytes(shape) and not is_fp8(shape)
    )
    grid = product(
        _up_to((16, 32, 64, 128, 256), max_block_m),
        _up_to((32, 64, 128, 256), max(shape.up_width, shape.hidden)),
        _steps(device, shape, fp8_block),
        (1, 16, 32, 64),
        (4, 8),
        (1, 2) if is_amd(device) else (2, 3, 4, 5),
    )
    for tile in map(Tile._make, grid):
        if smem_bytes(tile, device, shape) > device.smem_bytes:
            continue
        # The accumulator would spill, or the weights would as they are widened.
        threads = tile.warps * (64 if is_amd(device) else 32)
        if tile.block_m * tile.block_n * (2 if holds_product else 1) > _MAX_ACCUMULATORS * threads:
            continue
        if group_size(shape.dtype) and tile.block_n * tile.block_k > _MAX_WIDENED * threads:
            continue
        # Four warps over 256 rows are never the fastest, and some such tiles break the compiler.
        if tile.block_m == 256 and tile.warps == 4:
            continue
        yield tile


def _steps(device: Device, shape: Shape, fp8_block: int) -> tuple[int, ...]:
    """The values of BLOCK_SIZE_K that are worth trying."""
    if shape.weights.activation_group:
        # A step must lie within one block of scales, and a shorter one only scales more often.
        return (fp8_block,)
    if group_size(shape.dtype):
        # Each weight looks up its own scale, so a step may span groups. One that overhangs a row
        # is masked in SGLang, and reads past the weights in vLLM.
        return tuple(k for k in (32, 64, 128, 256) if shape.hidden % k == shape.ffn % k == 0)
    steps = _up_to((64, 128, 256), max(shape.hidden, shape.ffn))
    return (32, *steps) if is_amd(device) else steps  # large tiles fit 64 KiB in no other way


def useful_block_m(tokens: int) -> int:
    """The tallest tile worth trying: no expert gets more rows than there are tokens."""
    return max(tokens, _WGMMA_ROWS)


def _up_to(sizes: tuple[int, ...], extent: int) -> tuple[int, ...]:
    """The sizes up to the first that covers `extent`; larger ones only add padding."""
    return (sizes[0], *(size for size in sizes[1:] if size // 2 < extent))
