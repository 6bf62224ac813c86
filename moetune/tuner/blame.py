"""Which configs and kernels are held responsible when a measuring worker fails."""

from collections.abc import Sequence
from dataclasses import replace

from moetune.spec import Config, Status
from moetune.tuner.jobs import Fault

_DAMAGING = (Status.CRASH, Status.TIMEOUT, Status.WRONG_OUTPUT)


class Blame:
    """`kernels` are the ids of those that a config launches. If none is known, it stands alone."""

    def __init__(self) -> None:
        self._proven: set[str | Config] = set()  # these gave a right answer
        self._suspects: list[set[str | Config]] = []  # each set has faulted together

    def acquit(self, config: Config, kernels: Sequence[str]) -> None:
        self._proven.update((config, *kernels))

    def is_suspect(self, config: Config, kernels: Sequence[str]) -> bool:
        return any(suspects <= {config, *kernels} for suspects in self._suspects)

    def judge(self, fault: Fault, kernels: Sequence[str], fresh_worker: bool) -> Fault:
        """The fault, but with no config if the one that was running may be innocent."""
        if fault.config is None or fault.status not in _DAMAGING:
            return fault
        unproven = {part for part in kernels or (fault.config,) if part not in self._proven}
        # A crash, or a fault in kernels that have worked, may be an earlier config's doing.
        if not fresh_worker and (fault.status == Status.CRASH or not unproven):
            return replace(fault, config=None)
        if unproven:
            self._suspects.append(unproven)  # or each token count would pay for this fault
        return fault
