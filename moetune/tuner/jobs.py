"""What the driver asks of a backend, and what it gets back. These values cross processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moetune.spec import Config, Device, Status, Toolchain


@dataclass(frozen=True)
class Setup:
    """What a backend measures on."""

    device: Device
    toolchain: Toolchain
    defaults: Mapping[int, Config]  # by token count; a worker gives only its binding's own
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class DryRun:
    """Find out which kernels these configs launch, without launching them."""

    tokens: int
    configs: Sequence[Config]


@dataclass(frozen=True)
class Measure:
    """Check one config's output, and time it in turns with the anchor."""

    tokens: int
    config: Config
    anchor: Config | None = None
    best_ratio: float = 1.0  # the best latency so far over the anchor's


@dataclass(frozen=True)
class Retime:
    """Time these configs in shuffled rounds, and check their outputs again."""

    tokens: int
    configs: Sequence[Config]
    seconds: float
    until_clear: bool = False  # end once further rounds would not change the verdict


Job = DryRun | Measure | Retime


@dataclass(frozen=True)
class Timing:
    """The answer to Measure."""

    latency_us: float
    floor_us: float | None
    anchor_us: float | None = None  # at the same moment


@dataclass(frozen=True)
class Rounds:
    """The answer to Retime. Samples at the same position were taken in the same round."""

    samples_us: Mapping[Config, Sequence[float]]
    floor_us: float | None
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Fault:
    """A job that failed."""

    status: Status
    detail: str
    config: Config | None = None  # None if no config is to blame

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


Result = Timing | Rounds | Fault
