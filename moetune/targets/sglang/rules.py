"""Legal rows of SGLang's fused-MoE tables, and the rule that SGLang follows without one.

SGLang may have a second table for the down GEMM. A config holds that table's row, if it differs,
in fields that begin with `down_`. The search tries one row for both GEMMs.
"""

from collections.abc import Mapping, Sequence

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Shape, Value
from moetune.targets.engine import launch
from moetune.targets.engine.formats import is_fp8
from moetune.targets.engine.launch import Tile
from moetune.targets.sglang.sharding import SHARDING

DOWN = "down_"
_TMA_ALIGNMENT_BYTES = 16
_SMALL_SMEM_BYTES = 128 * 1024


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    stages = 2 if launch.is_amd(device) else 3
    if block := SHARDING.fp8_block(shape):
        tile = Tile(64, *block, 32, 4, stages)
    elif is_fp8(shape):
        tile = _fp8_tile_without_blocks(device, is_small_batch=tokens <= shape.experts)
    elif tokens <= shape.experts:
        tile = Tile(16, 32, 64, 1, 4, stages)
    else:
        tile = Tile(64, 64, 32, 8, 4, stages)
    return from_rows(launch.shrink_to_fit(tile, device, shape).config(), None, device)


def _fp8_tile_without_blocks(device: Device, is_small_batch: bool) -> Tile:
    amd = launch.is_amd(device)
    if device.smem_bytes < _SMALL_SMEM_BYTES and not amd:
        return Tile(32, 64, 256, 1, 4, 4) if is_small_batch else Tile(64, 128, 256, 64, 4, 2)
    tile = Tile(64, 128, 128, 1, 4, 4) if is_small_batch else Tile(128, 256, 128, 32, 8, 4)
    return tile._replace(stages=2) if amd else tile


def takes_sorted_rows(shape: Shape) -> bool:
    """With USE_TMA the down GEMM gets its input sorted by expert, which not every format knows."""
    return not shape.weights.scaled or SHARDING.fp8_block(shape) is not None


def check_config(config: Config, device: Device, shape: Shape) -> None:
    if DOWN + "BLOCK_SIZE_M" in config:
        raise IllegalConfigError("both GEMMs share one sort of the tokens, and so BLOCK_SIZE_M")
    if to_rows(config)[1].get("USE_TMA") and not takes_sorted_rows(shape):
        raise IllegalConfigError(
            f"with USE_TMA for the down GEMM, SGLang's output in {shape.dtype} would be wrong"
        )
    block = SHARDING.fp8_block(shape)
    for row in to_rows(config):
        launch.check_fields(row, device)
        tile = Tile.of(row, device)
        if block and tile.block_k > block[1]:
            raise IllegalConfigError(
                f"BLOCK_SIZE_K {tile.block_k} spans more than one block of {block[1]} scales, "
                "so SGLang's output would be wrong"
            )
        launch.check_tile(tile, device, shape)


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    aligned = all(
        width * shape.weights.itemsize % _TMA_ALIGNMENT_BYTES == 0
        for width in (shape.hidden, shape.ffn)
    )
    can_use_tma = device.capability >= 90 and aligned and takes_sorted_rows(shape)
    loads = (False, True) if can_use_tma else (False,)
    tiles = launch.candidates(device, shape, launch.useful_block_m(tokens))
    return {"tile": [tile.config() | {"USE_TMA": tma} for tile in tiles for tma in loads]}


def from_rows(up: Mapping[str, Value], down: Mapping[str, Value] | None, device: Device) -> Config:
    """The two tables' rows as one config, spelled so that those which run the same are equal."""
    config = _whole(up, device)
    down = _whole(up if down is None else {**down, "BLOCK_SIZE_M": up["BLOCK_SIZE_M"]}, device)
    if down == config:
        return config
    return config | {DOWN + name: value for name, value in down.items() if name != "BLOCK_SIZE_M"}


def to_rows(config: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
    """The rows with which SGLang runs this config's up and down GEMMs."""
    up = {name: value for name, value in config.items() if not name.startswith(DOWN)}
    down = {name.removeprefix(DOWN): value for name, value in config.items() if name not in up}
    if not down:
        return up, dict(up)
    return up, {name: value for name, value in up.items() if name == "BLOCK_SIZE_M"} | down


def _whole(row: Mapping[str, Value], device: Device) -> Config:
    return Tile.of(row, device).config() | row | {"USE_TMA": bool(row.get("USE_TMA", False))}
