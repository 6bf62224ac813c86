"""What the driver measures with: GPUs and compilers, or a recorded sweep."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from moetune.spec import Config, Origin, Shape
from moetune.tuner.jobs import Job, Result, Setup
from moetune.tuner.routing import Routing


class Readiness(Enum):
    UNPLANNED = auto()  # its kernels are not known yet
    BUILDING = auto()  # some of them are not compiled yet
    READY = auto()  # measuring it will not wait for a compiler
    SUSPECT = auto()  # ready, but its kernels have faulted in another trial


@dataclass
class Costs:
    """Where a run's time went. Compiling overlaps with the rest, and GPUs with each other."""

    startup_s: float = 0.0
    search_s: float = 0.0
    finals_s: float = 0.0
    total_s: float = 0.0
    compile_workers: int = 0
    kernels_compiled: int = 0
    kernels_cached: int = 0
    compile_cpu_s: float = 0.0
    cache_misses: int = 0  # kernels that a measurer had to compile itself
    plans: int = 0
    planning_s: float = 0.0
    measuring_s: float = 0.0
    retiming_s: float = 0.0
    restarts: int = 0
    proposing_s: float = 0.0
    committing_s: float = 0.0


class Lab(Protocol):
    """Measures one shape of one target. It has a lane for each GPU, and a job at a time in each."""

    origin: Origin
    target: str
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

    def accepts(self, tokens: int, config: Config) -> bool:
        """Whether a config from elsewhere, such as a stored one, can be tried."""

    def lanes(self) -> Sequence[bool]:
        """Whether each lane can take a job now."""

    def readiness(self, tokens: int, config: Config) -> Readiness: ...

    def build(self, wanted: Iterable[tuple[int, Config]]) -> bool:
        """Give idle compilers these (tokens, config), first to last. True if some stay idle."""

    def submit(self, lane: int, job: Job) -> None: ...

    def abandon(self) -> None:
        """Give up the jobs in flight, and blame no config."""

    def busy(self) -> bool:
        """Whether `wait` has anything to wait for."""

    def wait(self, seconds: float) -> list[tuple[Job, Result]]:
        """Wait until something ends, and give the results of Measure and Retime jobs."""

    def close(self) -> None:
        """Free the GPUs for another lab."""
