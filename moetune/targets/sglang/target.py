"""The SGLang target."""

from collections.abc import Collection, Mapping, Sequence

from moetune.spec import Config, Device, Shape
from moetune.targets.engine.target import EngineTarget
from moetune.targets.sglang import rules
from moetune.targets.sglang.package import PACKAGE
from moetune.targets.sglang.sharding import SHARDING
from moetune.targets.sglang.table_files import SglangTableFiles
from moetune.weights import CHANNEL_INT8_A16


class SglangTarget(EngineTarget):
    name = "sglang"
    binding = "moetune.targets.sglang.binding"
    # Its kernel has a branch for this one, but none of its loaders leads there.
    dtypes = tuple(name for name in EngineTarget.dtypes if name != CHANNEL_INT8_A16.name)
    package = PACKAGE
    sharding = SHARDING

    def __init__(self) -> None:
        self.table_files = SglangTableFiles(self)

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        return rules.default_config(device, shape, tokens)

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        rules.check_config(config, device, shape)

    def config_fields(self, device: Device, shape: Shape) -> Collection[str]:
        fields = super().config_fields(device, shape)
        return [*fields, *(rules.DOWN + field for field in fields)]

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        return rules.search_space(device, shape, tokens)


TARGET = SglangTarget()
