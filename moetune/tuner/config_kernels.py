"""Which kernels each config launches, as dry runs have found, and whether they are compiled."""

from collections.abc import Sequence

from moetune.spec import Config
from moetune.tuner.backend import Readiness
from moetune.tuner.jobs import Fault
from moetune.tuner.workers.builds import Builds
from moetune.tuner.workers.messages import Kernel


class ConfigKernels:
    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._found: dict[tuple[int, Config], tuple[str, ...] | Fault] = {}

    def add(self, tokens: int, config: Config, found: Sequence[Kernel] | Fault) -> None:
        """Take in a dry run's result."""
        if isinstance(found, Fault):
            self._found[tokens, config] = found
            return
        self._found[tokens, config] = tuple(kernel.id for kernel in found)
        for kernel in found:
            self._builds.add(kernel)

    def ids(self, tokens: int, config: Config) -> tuple[str, ...]:
        found = self._found.get((tokens, config), ())
        return () if isinstance(found, Fault) else found

    def fault(self, tokens: int, config: Config) -> Fault | None:
        """Why the config cannot run, if its dry run or a compiler has shown that."""
        found = self._found.get((tokens, config), ())
        if isinstance(found, Fault):
            return found
        return next(filter(None, map(self._builds.ended.get, found)), None)

    def readiness(self, tokens: int, config: Config) -> Readiness:
        if (tokens, config) not in self._found:
            return Readiness.NEEDS_DRY_RUN
        built = all(kernel in self._builds.ended for kernel in self.ids(tokens, config))
        return Readiness.READY if built or self.fault(tokens, config) else Readiness.BUILDING
