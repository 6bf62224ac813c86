"""Which native configs a device can run."""

from functools import lru_cache

from moetune.errors import IllegalConfigError
from moetune.kernels.config import GemmConfig, LayerConfig, parse_layer_config
from moetune.kernels.resources import accumulator_registers, smem_bytes
from moetune.spec import FP8_BLOCK, Config, Device

INLINE_ROUTES = 64  # the most routes that GEMM tiles can schedule for themselves
_SIZES = (16, 32, 64, 128, 256)
SPECIALIZED_ROWS = (32, 64, 96, 128, 160)


def objection(gemm: GemmConfig, device: Device, itemsize: int) -> str | None:
    """Why the device cannot run this GEMM config, if it cannot."""
    if not {gemm.tma, gemm.swap, gemm.persistent, gemm.specialized} <= {0, 1}:
        return "tma, swap, persistent and specialized must be 0 or 1"
    if gemm.block_m not in (SPECIALIZED_ROWS if gemm.specialized else _SIZES):
        return f"block_m cannot be {gemm.block_m}"
    if gemm.block_n not in _SIZES[1:] or gemm.block_k not in _SIZES:
        return "block_n must be a power of two from 32 to 256, and block_k one from 16"
    if gemm.warps not in (1, 2, 4, 8, 16) or not 1 <= gemm.stages <= 16:
        return "warps must be a power of two up to 16, and stages from 1 to 16"
    if itemsize == 1 and (gemm.block_k != FP8_BLOCK or gemm.block_n > FP8_BLOCK):
        return "block FP8 needs block_k 128 and block_n up to 128, so that a step has one scale"
    if gemm.specialized:
        if device.capability != 90 and device.arch != "cpu":
            return f"the specialized kernel needs a Hopper GPU, not {device.name}"
        if (gemm.block_n, gemm.warps) not in ((128, 4), (256, 8)) or gemm.block_k != 64:
            return "the specialized kernel needs block_k 64 and block_n 128 or 256, 32 per warp"
        if gemm.stages < 2 or not gemm.tma or not gemm.persistent:
            return "the specialized kernel needs tma, persistent and at least 2 stages"
    if (needed := smem_bytes(gemm, device, itemsize)) > device.smem_bytes:
        return (
            f"it needs {needed:,} bytes of shared memory; {device.name} has {device.smem_bytes:,}"
        )
    if accumulator_registers(gemm, device) > 256:
        return "its accumulator does not fit in registers"
    return None


def check_gemm(name: str, gemm: GemmConfig, device: Device, itemsize: int) -> None:
    if reason := objection(gemm, device, itemsize):
        raise IllegalConfigError(f"illegal config for {name}: {reason}")


@lru_cache(maxsize=4096)
def checked_layer_config(config: Config, device: Device, itemsize: int) -> LayerConfig:
    layer = parse_layer_config(config)
    sched = layer.sched
    if sched.block not in (32, 64, 128, 256) or sched.threads not in (64, 128, 256, 512, 1024):
        raise IllegalConfigError(
            "illegal config for the scheduler: block must be a power of two from 32 to 256, "
            "and threads one from 64 to 1024"
        )
    if sched.inline not in (0, 1):
        raise IllegalConfigError("illegal config for the scheduler: inline must be 0 or 1")
    check_gemm("the up GEMM", layer.up, device, itemsize)
    check_gemm("the down GEMM", layer.down, device, itemsize)
    return layer
