"""The native target, which hands each op to that op's rules."""

from collections.abc import Mapping, Sequence

from moetune.errors import InputError
from moetune.ops import OPS
from moetune.spec import EXPERTS, EXPERTS_BACKWARD, GROUPED_MM, Config, Device, Shape
from moetune.targets.base import Target
from moetune.targets.native import backward_rules, grouped_mm_rules, layer_rules
from moetune.targets.native.config import all_fields, fields_in_use
from moetune.targets.native.features import FEATURES
from moetune.targets.native.revision import native_revision
from moetune.targets.native.sharding import SHARDING
from moetune.weights import BUILT_IN

_RULES = {EXPERTS: layer_rules, GROUPED_MM: grouped_mm_rules, EXPERTS_BACKWARD: backward_rules}


class NativeTarget(Target):
    name = "native"
    binding = "moetune.targets.native.binding"
    ops = {name: OPS[name].variants for name in _RULES}  # noqa: RUF012
    dtypes = tuple(weights.name for weights in BUILT_IN)
    tile_features = FEATURES
    sharding = SHARDING

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        return self.brief(shape, _RULES[shape.op].default_config(device, shape, tokens))

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        _RULES[shape.op].check_config(config, device, shape)

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        space: Mapping[str, Sequence[Config]] = _RULES[shape.op].search_space(device, shape, tokens)
        return space

    def revision(self, shape: Shape | None = None, config: Config | None = None) -> str:
        return native_revision(shape, config)

    def check_shape(self, shape: Shape) -> None:
        super().check_shape(shape)
        side = max(shape.weights.scale_block or (1,))
        if shape.hidden % side or shape.ffn % side:
            raise InputError(
                f"the native {shape.dtype} kernels need H and F to be multiples of {side}, "
                f"not {shape.hidden} and {shape.ffn}"
            )

    def brief(self, shape: Shape, config: Config) -> Config:
        return (backward_rules.brief if shape.op == EXPERTS_BACKWARD else fields_in_use)(config)

    def complete(self, shape: Shape, config: Config) -> Config:
        return (backward_rules.complete if shape.op == EXPERTS_BACKWARD else all_fields)(config)


TARGET = NativeTarget()
