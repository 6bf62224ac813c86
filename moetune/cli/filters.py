"""Choosing stored rows by flags, and showing them, for the commands that work on many at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import typer

from moetune.cli.ops import checked_variant
from moetune.cli.output import print_table
from moetune.cli.shape import PartialShape
from moetune.cli.stores import AnyStore
from moetune.errors import InputError
from moetune.formats.records import entry_to_record
from moetune.spec import Entry, Key, check_top_k
from moetune.table.history import FormerWinner
from moetune.table.toolchains import release_of, triton_release
from moetune.table.verdicts import brief_config
from moetune.targets import load_target
from moetune.targets.row_filter import has_values
from moetune.tuner.request import parse_tokens
from moetune.weights import INT4

TokenFilter = Annotated[
    str | None, typer.Option("--tokens", metavar="T,T,...", help="Only these token counts.")
]
TritonFilter = Annotated[
    str | None,
    typer.Option("--triton", metavar="VERSION", help="Only the rows made under this release."),
]
KEY_COLUMNS = ("device", "E", "T", "H", "F", "top-k", "dtype", "target", "other")
ROW_COLUMNS = (*KEY_COLUMNS, "Triton")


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
    triton: str | None = None
    run: str | None = None

    def __post_init__(self) -> None:
        if self.target is not None:  # as keys name it, however the user did
            object.__setattr__(self, "target", load_target(self.target).name)
        _ = self._token_counts, self.fields  # refuses bad ones even if there is no row to match
        check_top_k(self.shape.top_k, self.shape.experts)
        check_triton(self.triton)

    @cached_property
    def fields(self) -> dict[str, int | str]:
        names = ("experts", "top_k", "hidden", "ffn", "dtype", "activation")
        given = {name: getattr(self.shape, name) for name in names}
        given |= {"target": self.target, "routing": self.routing, "op": self.op}
        given["variant"] = checked_variant(
            self.op, self.layout, self.target, self.unordered, self.shape.ep_size
        )
        return {name: value for name, value in given.items() if value is not None}

    @property
    def stored_ffn(self) -> int | None:
        """The F to ask a store for: any, where an imported file's name may count packed weights."""
        is_packed = any(weights.name == self.shape.dtype for weights in INT4)
        return None if is_packed else self.shape.ffn

    @property
    def narrows(self) -> bool:
        return bool(self.fields or self.device or self.tokens or self.triton or self.run)

    def read(self, store: AnyStore) -> Sequence[Entry]:
        if self.device is not None:
            store.check_device(self.device)
        table = store.table(self.device, experts=self.shape.experts, ffn=self.stored_ffn)
        return [entry for entry in table.entries if self.has_row(entry)]

    def read_history(self, store: AnyStore) -> list[FormerWinner]:
        if self.device is not None:
            store.check_device(self.device)
        past = store.former_winners(self.device, experts=self.shape.experts, ffn=self.stored_ffn)
        return [winner for winner in past if self.has_row(winner.entry)]

    def has_row(self, entry: Entry) -> bool:
        """Whether a row has every value given, the device aside."""
        made_under = triton_release(entry.toolchain.triton)
        if self.triton is not None and made_under != triton_release(self.triton):
            return False
        return self.run in (None, entry.run_id) and self.has(entry.key)

    def has(self, key: Key) -> bool:
        """Whether a key has every value given, the device aside."""
        if self._token_counts and key.tokens not in self._token_counts:
            return False
        if self.shape.experts and self.shape.ffn:  # all that an imported file's name says
            return has_values(key, self.fields)
        return all(getattr(key, name) == value for name, value in self.fields.items())

    @cached_property
    def _token_counts(self) -> set[int]:
        return set() if self.tokens is None else set(parse_tokens(self.tokens))


def check_triton(version: str | None) -> None:
    if version is not None and "." not in triton_release(version):
        raise InputError(f"--triton must be a version such as 3.6, not {version!r:.80}")


def row_cells(entry: Entry) -> list[object]:
    """A row under ROW_COLUMNS."""
    return [*key_cells(entry.key), release_of(entry) or None]


def change_record(old: Entry, new: Entry) -> dict[str, object]:
    return {"old": entry_to_record(old), "new": entry_to_record(new)}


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
        lines.append([*row_cells(either), *times, change])
    print_table([*ROW_COLUMNS, "old us", "new us", "change"], lines)


def _describe_change(old: Entry, new: Entry) -> str:
    before, after = (brief_config(entry.key, entry.config) for entry in (old, new))
    fields = [
        f"{name} {old.config.get(name, '-')} -> {new.config.get(name, '-')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    return ", ".join(fields) or "same config"
