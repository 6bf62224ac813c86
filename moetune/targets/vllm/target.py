"""The vLLM target."""

from collections.abc import Mapping, Sequence

from moetune.spec import Config, Device, Shape
from moetune.targets.engine.target import EngineTarget
from moetune.targets.vllm import rules


class VllmTarget(EngineTarget):
    name = "vllm"
    binding = "moetune.targets.vllm.binding"
    takes_padding_ids = False

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        return rules.default_config(device, shape, tokens)

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        rules.check_config(config, device, shape)

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        return rules.search_space(device, shape, tokens)


TARGET = VllmTarget()
