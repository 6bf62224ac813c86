"""A kernel's launch parameters, as they are stored and served."""

import json
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any

from moetune.errors import IllegalConfigError

Value = int | bool | str


class Config(Mapping[str, Value]):
    """A flat, immutable, hashable set of launch parameters, in its target's own names."""

    __slots__ = ("_hash", "_values")

    def __init__(self, values: Mapping[str, Value]) -> None:
        if not isinstance(values, Mapping):
            raise IllegalConfigError(f"a config must be an object, not {type(values).__name__}")
        self._values = dict(values)
        for name, value in self._values.items():
            if not isinstance(name, str) or not isinstance(value, int | str):
                raise IllegalConfigError(f"config field {name!r} must be a whole number or text")
        self._hash = hash(frozenset(self._values.items()))

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> ItemsView[str, Value]:
        # The inherited view calls back into Python for each field, and every answer copies them.
        return self._values.items()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._values == (other._values if isinstance(other, Config) else other)

    def __or__(self, changes: Mapping[str, Value]) -> "Config":
        return Config({**self._values, **changes})

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes, so the cached one must not travel.
        return Config, (self._values,)

    def __repr__(self) -> str:
        return f"Config({self._values})"

    def to_json(self) -> str:
        """The canonical text: equal configs give equal strings."""
        return json.dumps(self._values, sort_keys=True, separators=(",", ":"))
