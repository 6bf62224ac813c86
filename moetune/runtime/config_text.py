"""A config as an operator's argument. torch.compile cannot trace a JSON encoder."""

from collections.abc import Mapping
from functools import lru_cache

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Value


def config_text(config: Mapping[str, Value] | None) -> str | None:
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise IllegalConfigError(f"config must be a mapping, not {type(config).__name__}")
    return ",".join([f"{name}={config[name]}" for name in config])


@lru_cache(maxsize=4096)
def parse_config_text(text: str) -> Config:
    values = {}
    for name, _, value in (field.partition("=") for field in text.split(",") if field):
        if not value.isdecimal() and value not in ("False", "True"):
            raise IllegalConfigError(f"{name} must be a whole number, not {value!r}")
        values[name] = int(value) if value.isdecimal() else int(value == "True")
    return Config(values)
