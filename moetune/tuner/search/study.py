"""The search at one token count."""

import random
from collections.abc import Iterable, Mapping, Sequence

from moetune.spec import Config, Device, Key, Shape

Known = tuple[Key, Config, float | None]


class Search:
    def __init__(
        self, target: str, device: Device, shape: Shape, tokens: int, base: Config,
        space: Mapping[str, Sequence[Config]], seed: int = 0, known: Iterable[Known] = (),
    ) -> None:  # fmt: skip
        self._base = base
        self._told: dict[Config, float | None] = {}
        self._choices = [choice for choices in space.values() for choice in choices]
        random.Random(seed).shuffle(self._choices)

    def propose(self, n: int) -> list[Config]:
        best = next(iter(self.finalists(1)), self._base)
        found: list[Config] = []
        for choice in self._choices:
            if len(found) < n and (config := best | choice) not in self._told:
                found.append(config)
        return found

    def tell(self, config: Config, latency_us: float | None) -> None:
        self._told[config] = latency_us

    def finalists(self, n: int) -> list[Config]:
        ran = {config: us for config, us in self._told.items() if us is not None}
        return sorted(ran, key=ran.__getitem__)[:n]


def connect(searches: Sequence[Search], compile_cost: float = 0.0) -> None:
    """Let the searches of one shape learn from each other."""
