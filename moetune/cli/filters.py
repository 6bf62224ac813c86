"""Choosing stored rows by flags, and showing them, for the commands that work on many at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import typer

from moetune.cli.ops import checked_variant
from moetune.cli.output import print_table
from moetune.cli.shape import PartialShape
from moetune.spec import Entry, Key, check_top_k
from moetune.targets import load_target
from moetune.targets.row_filter import has_value
from moetune.tuner.request import parse_tokens

if TYPE_CHECKING:
    from moetune.db.store import Store

TokenFilter = Annotated[
    str | None, typer.Option("--tokens", metavar="T,T,...", help="Only these token counts.")
]
KEY_COLUMNS = ("device", "E", "T", "H", "F", "top-k", "dtype", "target", "other")


@dataclass(frozen=True)
class Selection:
    """The rows that have every value given."""

    shape: PartialShape
    device: str | None = None
    target: str | None = None
    routing: str | None = None
    tokens: str | None = None
    op: str | None = None
    layout: str | None = None
    unordered: bool = False

    def __post_init__(self) -> None:
        if self.target is not None:  # as keys name it, however the user did
            object.__setattr__(self, "target", load_target(self.target).name)
        _ = self._token_counts, self.fields  # refuses bad ones even if there is no row to match
        check_top_k(self.shape.top_k, self.shape.experts)

    @cached_property
    def fields(self) -> dict[str, int | str]:
        names = ("experts", "top_k", "hidden", "ffn", "dtype", "activation")
        given = {name: getattr(self.shape, name) for name in names}
        given |= {"target": self.target, "routing": self.routing, "op": self.op}
        given["variant"] = checked_variant(self.op, self.layout, self.target, self.unordered)
        return {name: value for name, value in given.items() if value is not None}

    @property
    def narrows(self) -> bool:
        return bool(self.fields or self.device or self.tokens)

    def read(self, store: "Store") -> Sequence[Entry]:
        if self.device is not None:
            store.check_device(self.device)
        table = store.table(self.device, experts=self.shape.experts, ffn=self.shape.ffn)
        return [entry for entry in table.entries if self.has(entry.key)]

    def has(self, key: Key) -> bool:
        """Whether a key has every value given, the device aside."""
        if self._token_counts and key.tokens not in self._token_counts:
            return False
        if self.shape.experts and self.shape.ffn:  # all that an imported file's name says
            return all(has_value(key, name, value) for name, value in self.fields.items())
        return all(getattr(key, name) == value for name, value in self.fields.items())

    @cached_property
    def _token_counts(self) -> set[int]:
        return set() if self.tokens is None else set(parse_tokens(self.tokens))


def key_cells(key: Key) -> list[object]:
    """A key under KEY_COLUMNS. The rarer qualifiers show only where they are not the default."""
    names = ("activation", "op", "routing", "variant")
    other = [
        getattr(key, name) for name in names if getattr(key, name) != Key._field_defaults[name]
    ]
    return [*key[:7], key.target, " ".join(other) or None]


def print_changes(pairs: Iterable[tuple[Entry | None, Entry | None]]) -> None:
    """One line for each pair of an old and a new row of one key."""
    lines = []
    for old, new in pairs:
        either = old or new
        assert either is not None
        change = _describe_change(old, new) if old and new else "removed" if old else "added"
        times = [old and old.latency_us, new and new.latency_us]
        lines.append([*key_cells(either.key), *times, change])
    print_table([*KEY_COLUMNS, "old us", "new us", "change"], lines)


def _describe_change(old: Entry, new: Entry) -> str:
    fields = [
        f"{name} {old.config.get(name, '-')} -> {new.config.get(name, '-')}"
        for name in {**old.config, **new.config}
        if old.config.get(name) != new.config.get(name)
    ]
    return ", ".join(fields) or "same config"
