"""Legal rows of vLLM's fused-MoE tables, and the rule that vLLM follows without one."""

from collections.abc import Mapping, Sequence

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Shape, Value
from moetune.targets.engine import launch
from moetune.targets.engine.formats import group_size, is_fp8
from moetune.targets.engine.launch import GROUPED_TILE, Tile
from moetune.targets.vllm.sharding import SHARDING


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    amd = launch.is_amd(device)
    if group_size(shape.dtype):
        row = {"BLOCK_SIZE_M": _grouped_block_m(device, shape, tokens), "GROUP_SIZE_M": 1}
        return from_row(row, device, shape)
    if block := SHARDING.fp8_block(shape):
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
            block_k=128 if tokens <= 64 or is_fp8(shape) else 64,
            group_m=16 if tokens // shape.experts > 128 else 1,
            warps=4 if tokens <= 128 else 8,
            stages=2 if amd else 4 if tokens <= 32 else 3,
        )
    return from_row(launch.shrink_to_fit(tile, device, shape).config(), device, shape)


def _grouped_block_m(device: Device, shape: Shape, tokens: int) -> int:
    # vLLM chose this for a CUDA kernel, but serving gives it to the Triton kernel all the same.
    is_sparse = shape.weights.bits == 4 and tokens * shape.top_k <= 6 * shape.experts
    if is_sparse and not launch.is_amd(device):
        return min(16, 1 << (tokens - 1).bit_length())
    return 16 if tokens <= 20 else 32 if tokens <= 40 else 64


def check_config(config: Config, device: Device, shape: Shape) -> None:
    if group_size(shape.dtype):
        config = _checked_for_groups(config, shape)
    launch.check_fields(config, device, extra=["SPLIT_K"])
    launch.check_tile(_launched(config, device, shape), device, shape)


def _checked_for_groups(config: Config, shape: Shape) -> Config:
    """The config with the tile that it runs, once it has passed what only this kernel demands."""
    if "USE_TMA" in config:
        raise IllegalConfigError(f"vLLM's {shape.dtype} kernel takes no 'USE_TMA'")
    config = _with_tile(config, shape)
    step = config["BLOCK_SIZE_K"]
    if isinstance(step, int) and step > 0 and (shape.hidden % step or shape.ffn % step):
        raise IllegalConfigError(
            f"BLOCK_SIZE_K {step} does not divide both H={shape.hidden} and F={shape.ffn}, so"
            f" vLLM's {shape.dtype} kernel would read past the end of the weights"
        )
    return config


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    # With this few tokens vLLM skips the sort and gives every tile a single row. It always
    # sorts under an expert map, and for the kernel for groups.
    may_skip_sort = shape.ep_size == 1 and not group_size(shape.dtype)
    unsorted = may_skip_sort and 4 * tokens * shape.top_k <= shape.experts
    max_block_m = 16 if unsorted else launch.useful_block_m(tokens)
    choices = []
    _, scale_columns = SHARDING.fp8_block(shape) or (0, 0)
    for tile in launch.candidates(device, shape, max_block_m, scale_columns):
        choices.append(config := from_row(tile.config(), device, shape))
        if _can_use_tma(tile, device, shape):
            choices.append(config | {"USE_TMA": False})
    return {"tile": choices}


def from_row(row: Mapping[str, Value], device: Device, shape: Shape) -> Config:
    """A table's row, spelled so that rows which launch the same kernel are equal."""
    kept = {name: value for name, value in row.items() if name not in ("SPLIT_K", "USE_TMA")}
    config = Config(kept) | _launched(row, device, shape).config()
    if _leaves_tile_open(row, shape):  # one token's two GEMMs then get different ones
        return Config({name: config[name] for name in config if name not in GROUPED_TILE})
    if SHARDING.fp8_block(shape) is None:
        return config
    return config | {"USE_TMA": bool(row.get("USE_TMA", True))}


def to_row(config: Config, shape: Shape) -> Config:
    """As a table must hold it. The kernel for groups needs SPLIT_K, and fails on USE_TMA."""
    if not group_size(shape.dtype):
        return config
    return Config({name: config[name] for name in config if name != "USE_TMA"}) | {"SPLIT_K": 1}


def _leaves_tile_open(row: Mapping[str, Value], shape: Shape) -> bool:
    """For groups, vLLM chooses both sizes at each launch unless the row has both."""
    return group_size(shape.dtype) is not None and not all(name in row for name in GROUPED_TILE)


def _with_tile(row: Mapping[str, Value], shape: Shape) -> Config:
    return Config({**row, **GROUPED_TILE} if _leaves_tile_open(row, shape) else row)


def _launched(row: Mapping[str, Value], device: Device, shape: Shape) -> Tile:
    """vLLM shortens a step that would span two blocks of scales."""
    tile = Tile.of(_with_tile(row, shape), device)
    block = SHARDING.fp8_block(shape)
    return tile._replace(block_k=min(tile.block_k, *block)) if block else tile


def _can_use_tma(tile: Tile, device: Device, shape: Shape) -> bool:
    """Whether USE_TMA changes either GEMM."""
    gemms = ((shape.up_width, shape.hidden), (shape.hidden, shape.ffn))
    return (
        SHARDING.fp8_block(shape) is not None
        and device.capability in range(90, 110)
        and any(n % tile.block_n == 0 and k % tile.block_k == 0 for n, k in gemms)
    )
