"""Which native configs a device can run."""

from dataclasses import replace
from functools import lru_cache

from moetune.errors import IllegalConfigError
from moetune.kernels.config import GemmConfig, LayerConfig, parse_layer_config
from moetune.kernels.resources import accumulator_registers, smem_bytes, weights_per_thread
from moetune.spec import FP8_BLOCK, Config, Device

INLINE_ROUTES = 64  # the most routes that GEMM tiles can schedule for themselves
_SIZES = (16, 32, 64, 128, 256)
SPECIALIZED_ROWS = (32, 64, 96, 128, 160)
SPECIALIZED_FP8 = GemmConfig(128, 256, FP8_BLOCK, 4, 8, tma=1, persistent=1, specialized=1)
_WARPS = (1, 2, 4, 8, 16)


def objection(gemm: GemmConfig, device: Device, itemsize: int) -> str | None:
    """Why the device cannot run this GEMM config, if it cannot."""
    if not {gemm.tma, gemm.swap, gemm.persistent, gemm.specialized} <= {0, 1}:
        return "tma, swap, persistent and specialized must be 0 or 1"
    if gemm.block_m not in (SPECIALIZED_ROWS if gemm.specialized else _SIZES):
        return f"block_m cannot be {gemm.block_m}"
    if gemm.block_n not in _SIZES[1:] or gemm.block_k not in _SIZES:
        return "block_n must be a power of two from 32 to 256, and block_k one from 16"
    if gemm.warps not in _WARPS or not 1 <= gemm.stages <= 16:
        return "warps must be a power of two up to 16, and stages from 1 to 16"
    if gemm.specialized:
        if reason := _specialized_objection(gemm, device, itemsize):
            return reason
    elif itemsize == 1 and (gemm.block_k != FP8_BLOCK or gemm.block_n > FP8_BLOCK):
        return "block FP8 needs block_k 128 and block_n up to 128, so that a step has one scale"
    if (needed := smem_bytes(gemm, device, itemsize)) > device.smem_bytes:
        return (
            f"it needs {needed:,} bytes of shared memory; {device.name} has {device.smem_bytes:,}"
        )
    if accumulator_registers(gemm, device) > 256:
        return "its accumulator does not fit in registers"
    return None


def _specialized_objection(gemm: GemmConfig, device: Device, itemsize: int) -> str | None:
    if device.capability != 90 and device.arch != "cpu":
        return f"the specialized kernel needs a Hopper GPU, not {device.name}"
    if itemsize == 1:
        if gemm != replace(SPECIALIZED_FP8, stages=gemm.stages):
            return "in block FP8 the specialized kernel is 128 x 256 x 128, 8 warps and no swap"
    elif (gemm.block_n, gemm.warps) not in ((128, 4), (256, 8)) or gemm.block_k != 64:
        return "the specialized kernel needs block_k 64 and block_n 128 or 256, 32 per warp"
    if gemm.stages < 2 or not gemm.tma or not gemm.persistent:
        return "the specialized kernel needs tma, persistent and at least 2 stages"
    return None


def _direct_objection(gemm: GemmConfig, device: Device, itemsize: int) -> str | None:
    if gemm != GemmConfig(1, gemm.block_n, gemm.block_k, 1, gemm.warps):
        return "with block_m 1, stages must be 1 and every switch 0"
    shortest = FP8_BLOCK if itemsize == 1 else 16
    if gemm.block_n not in (2, 4, 8, 16, 32, 64) or gemm.warps not in _WARPS:
        return "with block_m 1, block_n must be a power of two from 2 to 64, and warps one up to 16"
    if gemm.block_k not in (*_SIZES, 512, 1024, 2048, 4096) or gemm.block_k < shortest:
        return f"with block_m 1, block_k must be a power of two from {shortest} to 4096"
    if weights_per_thread(gemm, device) > 256:
        return "one step's weights do not fit in registers"
    return None


def check_gemm(
    name: str, gemm: GemmConfig, device: Device, itemsize: int, *, in_layer: bool = False
) -> None:
    """Only a layer has routes, which the direct kernels need."""
    judge = _direct_objection if in_layer and gemm.direct else objection
    if reason := judge(gemm, device, itemsize):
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
    if not {sched.inline, sched.pin} <= {0, 1}:
        raise IllegalConfigError("illegal config for the scheduler: inline and pin must be 0 or 1")
    check_gemm("the up GEMM", layer.up, device, itemsize, in_layer=True)
    check_gemm("the down GEMM", layer.down, device, itemsize, in_layer=True)
    return layer
