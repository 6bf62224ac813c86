"""The tiles of a native config, for the search's cost model."""

from dataclasses import fields
from typing import TypeVar

from moetune.errors import IllegalConfigError
from moetune.spec import EXPERTS_BACKWARD, GROUPED_MM, Config, Device, Shape
from moetune.targets.native.backward_config import settings_by_part
from moetune.targets.native.config import GemmConfig, SchedConfig, unclustered, whole_number
from moetune.targets.native.resources import smem_bytes
from moetune.targets.tiles import Gemm, GemmKernel, GemmTile, HelperKernel, TileFeatures

_Part = TypeVar("_Part", GemmConfig, SchedConfig)


class NativeFeatures(TileFeatures):
    priors = "native"

    def kernels(
        self, config: Config, device: Device, shape: Shape
    ) -> dict[str, GemmKernel | HelperKernel]:
        if shape.op == EXPERTS_BACKWARD:  # the cost model knows none of its GEMMs
            return {name: HelperKernel(values) for name, values in settings_by_part(config).items()}
        found: dict[str, GemmKernel | HelperKernel] = {}
        if sched := _read_part(config, "sched_", SchedConfig):
            found["sched"] = HelperKernel(tuple(vars(sched).items()))
        bare = shape.op == GROUPED_MM
        prefixes = {Gemm.BARE: ""} if bare else {Gemm.UP: "up_", Gemm.DOWN: "down_"}
        for name, prefix in prefixes.items():
            if gemm := _read_part(config, prefix, GemmConfig):
                own = vars(unclustered(gemm)) | {"clustered": int(gemm.clustered)}
                known = {key: value for key, value in own.items() if key in GemmTile._fields}
                needed = smem_bytes(gemm, device, shape.weights)
                found[name] = GemmKernel((name,), GemmTile(**known), needed)
        return found


def _read_part(config: Config, prefix: str, kind: type[_Part]) -> _Part | None:
    """None if the config has no field of this part."""
    stored = {field.name: prefix + field.name for field in fields(kind)}
    values = {name: whole_number(key, config[key]) for name, key in stored.items() if key in config}
    try:
        return kind(**values) if values else None
    except TypeError as error:
        raise IllegalConfigError(f"the config is incomplete: {error}") from None


FEATURES = NativeFeatures()
