"""Legal rows of vLLM's fused-MoE tables, and the rule that vLLM follows without one."""

from collections.abc import Mapping, Sequence

from moetune.spec import Config, Device, Shape, Value
from moetune.targets.engine import launch
from moetune.targets.engine.launch import Tile
from moetune.targets.vllm.sharding import SHARDING


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    amd = launch.is_amd(device)
    if block := SHARDING.scale_block(shape):
        block_n, block_k = block
        narrow = tokens <= 8 and block_n >= 64 and not amd
        tile = Tile(
            block_m=16 if tokens <= 64 else 64,
            block_n=64 if narrow else block_n,
            block_k=block_k,
            group_m=1 if tokens <= 16 else 32,
            warps=4,
            stages=2 if amd else 4 if narrow and tokens <= 4 else 3,
        )
    else:
        tile = Tile(
            block_m=16 if tokens <= 32 else 32 if tokens <= 96 else 64 if tokens <= 512 else 128,
            block_n=64 if tokens <= 64 else 128,
            block_k=128 if tokens <= 64 else 64,
            group_m=16 if tokens // shape.experts > 128 else 1,
            warps=4 if tokens <= 128 else 8,
            stages=2 if amd else 4 if tokens <= 32 else 3,
        )
    return from_row(launch.shrink_to_fit(tile, device, shape).config(), device, shape)


def check_config(config: Config, device: Device, shape: Shape) -> None:
    launch.check_fields(config, device, extra=["SPLIT_K"])
    launch.check_tile(_launched(config, device, shape), device, shape)


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    # With this few tokens vLLM skips the sort and gives every tile a single row. It always
    # sorts under an expert map.
    unsorted = shape.ep_size == 1 and 4 * tokens * shape.top_k <= shape.experts
    max_block_m = 16 if unsorted else launch.useful_block_m(tokens)
    choices = []
    _, scale_columns = SHARDING.scale_block(shape) or (0, 0)
    for tile in launch.candidates(device, shape, max_block_m, scale_columns):
        choices.append(config := from_row(tile.config(), device, shape))
        if _can_use_tma(tile, device, shape):
            choices.append(config | {"USE_TMA": False})
    return {"tile": choices}


def from_row(row: Mapping[str, Value], device: Device, shape: Shape) -> Config:
    """A table's row, spelled so that rows which launch the same kernel are equal."""
    kept = {name: value for name, value in row.items() if name not in ("SPLIT_K", "USE_TMA")}
    config = Config(kept) | _launched(row, device, shape).config()
    if shape.weights.scale_block is None:
        return config
    return config | {"USE_TMA": bool(row.get("USE_TMA", True))}


def _launched(row: Mapping[str, Value], device: Device, shape: Shape) -> Tile:
    """vLLM shortens a step that would span two blocks of scales."""
    tile = Tile.of(row, device)
    block = SHARDING.scale_block(shape)
    return tile._replace(block_k=min(tile.block_k, *block)) if block else tile


def _can_use_tma(tile: Tile, device: Device, shape: Shape) -> bool:
    """Whether USE_TMA changes either GEMM."""
    gemms = ((shape.up_width, shape.hidden), (shape.hidden, shape.ffn))
    return (
        shape.weights.scale_block is not None
        and device.capability in range(90, 110)
        and any(n % tile.block_n == 0 and k % tile.block_k == 0 for n, k in gemms)
    )
