"""The one line in an engine's log that says which of its MoE layers the plug-in serves."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

_NUMBER = re.compile(r"[0-9]+")


class LayerReport:
    """Collects a verdict on each layer. A later verdict on a layer replaces the earlier one."""

    def __init__(self, engine: str, service: str) -> None:
        """`engine` is its package's name. `service` is what a layer gets, like "our kernels"."""
        # An engine gives handlers only to the loggers under its own name.
        self.log = logging.getLogger(f"{engine}.moetune")
        self._service = service
        self._verdicts: dict[str, tuple[bool, str]] = {}
        self._written: str | None = None

    def took(self, layer: str | int, description: str) -> None:
        """`layer` is the engine's name or number for it. `description` is like "bf16"."""
        self._verdicts[str(layer)] = True, description

    def left(self, layer: str | int, reason: str) -> None:
        """`reason` is a clause, like "the experts have biases"."""
        self._verdicts[str(layer)] = False, reason

    def write(self) -> None:
        """Log the line, unless it was the last one logged. It warns if any layer was left."""
        line = self._line()
        if line != self._written:
            self._written = line
            took_all = {taken for taken, _ in self._verdicts.values()} == {True}
            self.log.log(logging.INFO if took_all else logging.WARNING, "%s", line)

    def _line(self) -> str:
        if not self._verdicts:
            return f"moetune: the model has no MoE layer that could use {self._service}"
        layers = defaultdict[tuple[bool, str], list[str]](list)
        for layer, verdict in self._verdicts.items():
            layers[verdict].append(layer)
        count = sum(taken for taken, _ in self._verdicts.values())
        parts = [f"moetune: {count} of {len(self._verdicts)} MoE layers use {self._service}"]
        for (taken, text), names in sorted(layers.items(), key=lambda group: not group[0][0]):
            verb = "took" if taken else "left to the engine"
            parts.append(f"{verb} {_abbreviated(names)} ({' '.join(text.split())})")
        return "; ".join(parts)


def _abbreviated(names: Sequence[str]) -> str:
    """Names that differ only in their first number are joined: `layers.[0-2,5].mlp`."""
    numbers = defaultdict[tuple[str, str], list[int]](list)
    unnumbered = []
    for name in names:
        if found := _NUMBER.search(name):
            numbers[name[: found.start()], name[found.end() :]].append(int(found[0]))
        else:
            unnumbered.append(name)
    joined = [f"{start}[{_ranges(each)}]{end}" for (start, end), each in numbers.items()]
    return ", ".join(joined + unnumbered)


def _ranges(numbers: Sequence[int]) -> str:
    runs = []
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(runs)
