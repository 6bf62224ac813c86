"""The rules of the bare grouped GEMM. Its stored config is one `GemmConfig`, with no prefix."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Shape
from moetune.targets.native.clusters import clustered_choices
from moetune.targets.native.config import GemmConfig, whole_number
from moetune.targets.native.defaults import default_gemm
from moetune.targets.native.limits import check_gemm
from moetune.targets.native.space import gemm_space
from moetune.targets.native.traffic import with_prefetch
from moetune.weights import BF16, WeightFormat


@lru_cache(maxsize=4096)
def flat_gemm(gemm: GemmConfig) -> Config:
    return Config(vars(gemm))


@lru_cache(maxsize=4096)
def parse_gemm_config(config: Config) -> GemmConfig:
    """Read stored fields. A switch that is absent is off, so older configs stay valid."""
    values = {name: whole_number(name, value) for name, value in config.items()}
    try:
        return GemmConfig(**values)
    except TypeError as error:
        raise IllegalConfigError(f"this is not a GEMM's config: {error}") from None


def _with_switches(gemm: GemmConfig, shape: Shape, rows: int) -> GemmConfig:
    """Weights that lie along N are read in long pieces as it is."""
    along_k = shape.variant == "gnk"
    return with_prefetch(gemm, shape.experts, rows, shape.hidden, BF16) if along_k else gemm


def default_config(
    device: Device, shape: Shape, tokens: int, weights: WeightFormat = BF16
) -> Config:
    gemm = default_gemm(device, shape.experts, tokens, shape.ffn, shape.hidden, weights)
    return flat_gemm(_with_switches(gemm, shape, tokens))


def check_config(config: Config, device: Device, shape: Shape) -> None:
    check_gemm(parse_gemm_config(config), device, shape.weights)


def search_space(device: Device, shape: Shape, tokens: int) -> Mapping[str, Sequence[Config]]:
    gemms = gemm_space(device, shape.experts, tokens, shape.ffn, shape.hidden)
    gemms = [_with_switches(gemm, shape, tokens) for gemm in gemms]
    gemms += clustered_choices(device, shape.experts, tokens, shape.weights)
    choices = [default_config(device, shape, tokens), *map(flat_gemm, gemms)]
    return {"gemm": list(dict.fromkeys(choices))}
