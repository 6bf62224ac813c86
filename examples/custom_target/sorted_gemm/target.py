"""The kernel's rules. The service and the store import this module, so it must not import torch."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from moetune.errors import IllegalConfigError, InputError
from moetune.spec import Config, Device, Shape
from moetune.targets import Target
from moetune.targets.tiles import GemmTile, pipeline_bytes

CHOICES = {
    "block_m": (16, 32, 64, 128),
    "block_n": (64, 128),
    "block_k": (64, 128),
    "stages": (2, 3, 4),
    "warps": (4, 8),
}


class SortedGemm(Target):
    name = "sorted-gemm"
    binding = "sorted_gemm.binding"
    dtypes = ("bf16", "fp16")

    def check_shape(self, shape: Shape) -> None:
        super().check_shape(shape)
        if shape.activation != "silu":
            raise InputError(f"the {self.name} target takes silu, not {shape.activation}")

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        return Config({"block_m": 32, "block_n": 64, "block_k": 64, "stages": 2, "warps": 4})

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        if config.keys() != CHOICES.keys():
            raise IllegalConfigError(f"a config must have exactly {', '.join(CHOICES)}")
        for name, values in CHOICES.items():
            if config[name] not in values:
                raise IllegalConfigError(f"{name} must be one of {values}, not {config[name]!r}")
        if pipeline_bytes(GemmTile(**config), shape.weights, in_place=True) > device.smem_bytes:
            raise IllegalConfigError(f"its tiles do not fit in {device.name}'s shared memory")

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        rows = product(*CHOICES.values())
        every = (Config(dict(zip(CHOICES, row, strict=True))) for row in rows)
        return {"tile": [config for config in every if not self.why_illegal(config, device, shape)]}

    def revision(self, shape: Shape | None = None, config: Config | None = None) -> str:
        source = Path(__file__).with_name("binding.py").read_bytes()
        return hashlib.sha256(source).hexdigest()[:12]


TARGET = SortedGemm()
