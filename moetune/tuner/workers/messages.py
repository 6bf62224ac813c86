"""What passes between the parent and its workers, besides jobs and their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Shape, Status
from moetune.tuner.jobs import Fault, Result
from moetune.tuner.routing import Routing

_MAX_DETAIL = 600


@dataclass(frozen=True)
class Limits:
    """How long a worker may take, and how much it does before a fresh one takes over."""

    start_s: float = 300.0  # importing an engine, filling the weights, computing a reference
    compile_s: float = 30.0
    launch_s: float = 4.0  # more for a layer whose floor is long
    compiles: int = 40
    jobs: int = 10_000
    loaded_kernels: int = 1500


@dataclass(frozen=True)
class Open:
    """A measurer's first message. It answers with a Setup, or with a MoetuneError."""

    shape: Shape
    tokens: Sequence[int]
    routing: Routing
    seed: int
    limits: Limits


class Busy(NamedTuple):
    """A measurer's notice of how long its next step may take, and who is to blame if it fails."""

    seconds: float
    config: Config | None


class Reply(NamedTuple):
    """A measurer's answer to one job."""

    result: "Result | KernelsFound"
    spent: bool  # it must not be given another job
    misses: int  # kernels that it had to compile itself


class Kernel(NamedTuple):
    """One specialisation of a Triton function."""

    id: str
    source: bytes | None  # for a compile worker; None if it is loaded already or cannot travel


class KernelsFound(NamedTuple):
    """The answer to DryRun."""

    kernels: Mapping[Config, Sequence[Kernel] | Fault]


class Built(NamedTuple):
    """A compile worker's answer."""

    fault: Fault | None
    cpu_s: float
    cached: bool


def describe(error: BaseException) -> str:
    """An error's type and text, cut in the middle if it is long."""
    text = f"{type(error).__name__}: {error}"
    if error.__cause__ is not None:
        text += f" ({type(error.__cause__).__name__}: {error.__cause__})"
    text = " ".join(text.split())
    half = _MAX_DETAIL // 2
    return text if len(text) <= _MAX_DETAIL else f"{text[:half]} ... {text[-half:]}"


def fault_of(error: Exception, config: Config | None, otherwise: Status) -> Fault:
    """The trial status that an exception stands for."""
    # By name, because the parent reads this module and never imports torch or Triton.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "OutOfResources" in kinds or isinstance(error, IllegalConfigError):
        status = Status.OUT_OF_RESOURCES
    elif kinds & {"OutOfMemoryError", "MemoryError"} or "out of memory" in str(error):
        status = Status.OUT_OF_MEMORY
    else:
        status = otherwise
    return Fault(status, describe(error), config)
