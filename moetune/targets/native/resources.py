"""What a GEMM config asks of a multiprocessor, estimated without compiling it."""

from dataclasses import replace

from moetune.spec import Device
from moetune.targets.native.config import GemmConfig, unclustered, without_traffic_switches
from moetune.targets.tiles import pipeline_bytes
from moetune.weights import BF16, WeightFormat

_REGISTER_FILE = 65536
_SMEM_RESERVED_BYTES = 1024
_SCALE_COPIES = 128  # of the weights' scales, in a stage of the block FP8 Hopper kernel
_GROUP_BYTES = 5  # at most: an fp32 scale and a zero point


def smem_bytes(config: GemmConfig, device: Device, weights: WeightFormat = BF16) -> int:
    """An upper bound of one program's shared memory, on each multiprocessor that it has."""
    config = unclustered(config)
    in_place = device.capability >= 90  # a narrow tile may need a buffer less
    has_scales = config.specialized and weights.activation_group
    scale_bytes = 4 * (config.block_m + _SCALE_COPIES) if has_scales else 0
    operands = pipeline_bytes(config, weights, in_place, scale_bytes)
    if config.specialized:
        is_large = config.block_n == 256 and (config.block_m >= 128 or has_scales)
        exchange = 8192 if is_large else 16 * config.block_n
        if config.compact:
            exchange = config.block_n**2 // 4
        return operands + exchange + 512
    if weights.code:
        operands += _widening_bytes(config, weights)
    result = min(config.block_m * config.block_n * max(weights.bits // 8, 2), 32768)
    if config.persistent:
        # The next tile's loads are in flight while the result passes through shared memory.
        return operands + result + 512
    return max(operands, result) + 512 * in_place


def _widening_bytes(config: GemmConfig, weights: WeightFormat) -> int:
    """Each stage's scales and zero points, and a step's weights on their way to the product."""
    assert weights.scale_block is not None
    step = config.block_n * config.block_k
    return config.stages * step // weights.scale_block[1] * _GROUP_BYTES + 2 * step


def accumulator_registers(config: GemmConfig, device: Device) -> int:
    return config.block_m * config.block_n // (config.warps * device.warp_size)


def weights_per_thread(config: GemmConfig, device: Device) -> int:
    """In one step."""
    return config.block_n * config.block_k // (config.warps * device.warp_size)


def specialized_registers(config: GemmConfig) -> int:
    """The limit for a thread: the register file, shared by one program of 12 warps or two of 8."""
    return 168 if config.warps == 8 else 128


def widening_registers(config: GemmConfig) -> int:
    """The limit for a thread of the 4-bit Hopper kernel: room for four, three or two programs."""
    return 128 if config.block_m <= 32 else 168 if config.block_m == 64 else 255


def programs_per_sm(config: GemmConfig, device: Device, weights: WeightFormat = BF16) -> int:
    by_smem = (device.smem_bytes + _SMEM_RESERVED_BYTES) // (
        smem_bytes(config, device, weights) + _SMEM_RESERVED_BYTES
    )
    if config.specialized and weights.code:
        by_registers = _REGISTER_FILE // (
            widening_registers(config) * config.warps * device.warp_size
        )
    elif config.specialized:
        by_registers = 8 // config.warps
    else:
        registers = min(accumulator_registers(config, device) + 72, 255)
        by_registers = _REGISTER_FILE // (registers * config.warps * device.warp_size)
    return max(1, min(by_smem, by_registers))


def portable(config: GemmConfig, weights: WeightFormat = BF16) -> GemmConfig:
    """The nearest config of the portable kernel, within the same shared memory."""
    if config.direct:
        return GemmConfig(1, 32, min(config.block_k, 512), 1, 4)
    if weights.code:
        block_m = min(max(1 << (config.block_m.bit_length() - 1), 16), 64)
        assert weights.scale_block is not None
        block_k = max(weights.scale_block[1], 64)  # a step holds whole groups
        return GemmConfig(block_m, 128, block_k, 3, 4, tma=1, swap=1, scatter=config.scatter)
    if weights.scaled:
        step = weights.activation_group or 128
        tile = GemmConfig(64, step, step, config.stages, 4, tma=1, scatter=config.scatter)
        is_short = weights.activation_group and config.swap
        return replace(tile, block_m=config.block_m, swap=1) if is_short else tile
    block_m = 1 << (unclustered(config).block_m.bit_length() - 1)
    swap = int(block_m < 64)
    plain = without_traffic_switches(config)
    return replace(plain, block_m=block_m, swap=swap, persistent=0, specialized=0, overlap=0)


def merged_tile(up: GemmConfig, down: GemmConfig, device: Device) -> GemmConfig:
    """The one tile of a merged layer. The exchange of compact rows may cost it a stage."""
    tile = replace(up, paced=0, compact=down.compact, merged=1, held=down.held)
    while smem_bytes(tile, device) > device.smem_bytes:
        tile = replace(tile, stages=tile.stages - 1)
    return tile
