"""The vLLM target."""

from collections.abc import Mapping, Sequence

from moetune.spec import Config, Device, Shape
from moetune.targets.engine.target import EngineTarget
from moetune.targets.vllm import rules
from moetune.targets.vllm.package import PACKAGE
from moetune.targets.vllm.sharding import SHARDING
from moetune.targets.vllm.table_files import VllmTableFiles


class VllmTarget(EngineTarget):
    name = "vllm"
    binding = "moetune.targets.vllm.binding"
    takes_padding_ids = False
    package = PACKAGE
    sharding = SHARDING

    def __init__(self) -> None:
        self.table_files = VllmTableFiles(self)

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        return rules.default_config(device, shape, tokens)

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        rules.check_config(config, device, shape)

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        return rules.search_space(device, shape, tokens)


TARGET = VllmTarget()
