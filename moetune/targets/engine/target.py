"""A serving engine's Triton kernel as a target."""

from collections.abc import Collection

from moetune.errors import InputError
from moetune.spec import EXPERTS, MAX_EP_SIZE, Config, Device, Shape, layer_variant
from moetune.targets.base import Target
from moetune.targets.engine.features import FEATURES
from moetune.targets.engine.formats import group_size
from moetune.targets.engine.installed import Package, kernel_revision
from moetune.targets.engine.launch import SPELLINGS
from moetune.targets.engine.table_name import DTYPE_WORDS, KEY_WORDS


class EngineTarget(Target):
    package: Package
    ops = {EXPERTS: tuple(map(layer_variant, range(1, MAX_EP_SIZE + 1)))}  # noqa: RUF012
    dtypes: tuple[str, ...] = (*DTYPE_WORDS, *KEY_WORDS)
    budget_s = 80.0  # an engine takes some twenty seconds to import
    tile_features = FEATURES

    @property
    def title(self) -> str:
        return self.package.title

    def check_installed(self) -> None:
        self.package.require()

    def check_shape(self, shape: Shape) -> None:
        super().check_shape(shape)
        group = group_size(shape.dtype)
        if group and (shape.hidden % group or shape.ffn % group):
            raise InputError(
                f"{self.title}'s {shape.dtype} kernel needs H and F to be multiples of {group},"
                f" not {shape.hidden} and {shape.ffn}"
            )

    def revision(self, shape: Shape | None = None, config: Config | None = None) -> str | None:
        if shape and group_size(shape.dtype):
            return kernel_revision(self.package, "fused_moe_kernel_gptq_awq")
        return kernel_revision(self.package)

    def config_fields(self, device: Device, shape: Shape) -> Collection[str]:
        return SPELLINGS.values()
