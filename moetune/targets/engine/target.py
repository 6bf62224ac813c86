"""A serving engine's Triton kernel as a target."""

from moetune.spec import Config, Shape
from moetune.targets.base import Target
from moetune.targets.engine import installed
from moetune.targets.engine.features import FEATURES


class EngineTarget(Target):
    dtypes = ("bf16", "fp16", "fp8_block")
    budget_s = 80.0  # an engine takes some twenty seconds to import
    tile_features = FEATURES

    def check_installed(self) -> None:
        installed.require_engine(self.name)

    def revision(self, shape: Shape | None = None, config: Config | None = None) -> str | None:
        return installed.kernel_revision(self.name)
