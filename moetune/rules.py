"""What is known of each target's configs with no GPU: which are legal, and which is the default."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from moetune.errors import IllegalConfigError
from moetune.spec import GROUPED_MM, TARGETS, Config, Device, Shape, check_choice, check_op


class Rules(Protocol):
    """A module that describes a target's configs for one op. It needs neither torch nor Triton."""

    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        """The config for an untuned layer. The device can always run it."""

    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        """Raise IllegalConfigError if the config is malformed, unsafe or beyond the device."""

    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        """The legal choices for each part of a config.

        Parts have disjoint fields and can be searched one at a time: `config | choice` is a whole
        legal config for any whole legal `config`.
        """


_MODULES = {
    ("native", "experts"): "moetune.kernels.rules",
    ("native", GROUPED_MM): "moetune.kernels.grouped_mm_rules",
    ("vllm", "experts"): "moetune.engines.vllm_rules",
    ("sglang", "experts"): "moetune.engines.sglang_rules",
}


@cache
def rules_for(target: str, op: str = "experts") -> Rules:
    check_choice("target", target, TARGETS)
    check_op(op, target)
    return cast(Rules, import_module(_MODULES[target, op]))


def refusal(rules: Rules, config: Config, device: Device, shape: Shape) -> str | None:
    """Why the device cannot run this config, if it cannot."""
    try:
        rules.check_config(config, device, shape)
    except IllegalConfigError as error:
        return str(error)
    return None
