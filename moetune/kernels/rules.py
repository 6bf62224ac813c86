"""Legal native configs, and the default rule."""

from collections.abc import Mapping, Sequence
from itertools import product

from moetune.errors import IllegalConfigError
from moetune.kernels.config import GemmConfig, LayerConfig, SchedConfig, flatten, parse_layer_config
from moetune.spec import Config, Device, Shape


def default_config(device: Device, shape: Shape, tokens: int) -> Config:
    gemm = GemmConfig(16 if tokens * shape.top_k < 16 * shape.experts else 64, 64, 64, 3, 4)
    return LayerConfig(SchedConfig(128, 256), gemm, gemm).flat()


def _fits(gemm: GemmConfig, device: Device) -> bool:
    return (gemm.block_m + gemm.block_n) * gemm.block_k * 2 * gemm.stages <= device.smem_bytes


def check_config(config: Config, device: Device, shape: Shape) -> None:
    layer = parse_layer_config(config)
    if not _fits(layer.up, device) or not _fits(layer.down, device):
        raise IllegalConfigError(f"the tiles need more shared memory than {device.name} has")


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    sizes = product((16, 32, 64, 128), (64, 128, 256), (64, 128), (3, 4), (4, 8), (0, 1))
    gemms = [gemm for values in sizes if _fits(gemm := GemmConfig(*values), device)]
    return {
        "sched": [flatten("sched", SchedConfig(*v)) for v in product((64, 128), (128, 256))],
        "up": [flatten("up", gemm) for gemm in gemms],
        "down": [flatten("down", gemm) for gemm in gemms],
    }
