"""The SGLang target."""

from collections.abc import Mapping, Sequence

from moetune.spec import Config, Device, Shape
from moetune.targets.engine.target import EngineTarget
from moetune.targets.sglang import rules


class SglangTarget(EngineTarget):
    name = "sglang"
    binding = "moetune.targets.sglang.binding"

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        return rules.default_config(device, shape, tokens)

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        rules.check_config(config, device, shape)

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        return rules.search_space(device, shape, tokens)


TARGET = SglangTarget()
