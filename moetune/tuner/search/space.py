"""The configs that a search chooses from, as one numbered choice for each part."""

import math
from collections.abc import Mapping, Sequence

from moetune.spec import Config

Point = tuple[int, ...]  # a whole config: the index of its choice in each part


class Space:
    """`base` is a legal config. It supplies the fields that no part has."""

    def __init__(self, base: Config, parts: Mapping[str, Sequence[Config]]) -> None:
        parts = {name: choices for name, choices in parts.items() if choices} or {"base": [base]}
        self.base, self.names = base, list(parts)
        self.choices = [list(dict.fromkeys(choices)) for choices in parts.values()]
        # Choices past these counts came with a config from elsewhere, and are never offered.
        self.offered = [len(choices) for choices in self.choices]
        self.fields = [
            tuple(dict.fromkeys(name for choice in choices for name in choice))
            for choices in self.choices
        ]
        self._indices = [{choice: i for i, choice in enumerate(own)} for own in self.choices]
        self._owners = {name: part for part, own in enumerate(self.fields) for name in own}
        self._fixed = {name: value for name, value in base.items() if name not in self._owners}

    @property
    def size(self) -> int:
        return math.prod(self.offered)

    def offers(self, point: Point) -> bool:
        return all(i < count for i, count in zip(point, self.offered, strict=True))

    def config(self, point: Point) -> Config:
        values = dict(self._fixed)
        for choices, i in zip(self.choices, point, strict=True):
            values.update(choices[i].items())
        return Config(values)

    def locate(self, config: Config) -> Point:
        """Any legal config's point. Choices that are new are added, but not offered."""
        pieces: list[dict[str, int | str]] = [{} for _ in self.names]
        for name, value in config.items():
            if self._fixed.get(name) != value:
                pieces[self._owners.get(name, 0)][name] = value
        return tuple(self._index(part, Config(piece)) for part, piece in enumerate(pieces))

    def _index(self, part: int, choice: Config) -> int:
        indices = self._indices[part]
        if choice not in indices:
            indices[choice] = len(indices)
            self.choices[part].append(choice)
        return indices[choice]


def with_choice(point: Point, part: int, i: int) -> Point:
    return (*point[:part], i, *point[part + 1 :])
