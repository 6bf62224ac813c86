"""What the driver measures with: GPUs and compilers, or a recorded sweep."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Protocol

from moetune.spec import Config, Origin, Shape
from moetune.targets import Target
from moetune.tuner.costs import Costs
from moetune.tuner.jobs import Job, Result, Setup
from moetune.tuner.routing import Routing


class Readiness(Enum):
    NEEDS_DRY_RUN = auto()  # its kernels are not known yet
    BUILDING = auto()  # some of them are not compiled yet
    READY = auto()  # measuring it will not wait for a compiler
    SUSPECT = auto()  # ready, but its kernels have faulted in another trial


class Backend(Protocol):
    """Measures one shape of one target. Each of its GPUs takes one job at a time.

    Its configs are complete: they have every field, as `Target.complete` gives them.
    """

    origin: Origin
    target: Target
    sampler: str  # the one asked for, or the default for this target
    shape: Shape
    tokens: tuple[int, ...]
    routing: Routing
    source: str | None  # what tells two recordings of one shape apart
    costs: Costs

    def start(self) -> Setup:
        """Wait until jobs can be taken. Raises if this machine cannot measure the layer."""

    def space(self, tokens: int) -> Mapping[str, Sequence[Config]]:
        """The choices for each part of a config."""

    def base(self, tokens: int) -> Config:
        """A legal config, which supplies the fields that no part has."""

    def admit(self, tokens: int, config: Config) -> Config | None:
        """A config from elsewhere, such as a stored one, completed. None if it cannot be tried."""

    def idle_gpus(self) -> Sequence[bool]:
        """Whether each GPU can take a job now."""

    def readiness(self, tokens: int, config: Config) -> Readiness: ...

    def build(self, wanted: Iterable[tuple[int, Config]]) -> bool:
        """Give idle compilers these (tokens, config), first to last. True if some stay idle."""

    def submit(self, gpu: int, job: Job) -> None: ...

    def abandon(self) -> None:
        """Give up the jobs in flight, and blame no config."""

    def busy(self) -> bool:
        """Whether `wait` has anything to wait for."""

    def wait(self, seconds: float) -> list[tuple[Job, Result]]:
        """Wait until something ends, and give the results of Measure and Retime jobs."""

    def close(self) -> None:
        """Free the GPUs for another backend."""
