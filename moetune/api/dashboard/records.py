"""What the dashboard's views share: layers, rows, former winners and pages of lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from moetune.db.store import Store
from moetune.ops import OPS
from moetune.spec import EXPERTS, Entry, Key
from moetune.table.history import FormerWinner
from moetune.table.toolchains import release_of
from moetune.table.verdicts import brief_config

_T = TypeVar("_T")
Record = dict[str, Any]


class Page(NamedTuple):
    number: int  # from 1
    size: int

    def cut(self, items: Sequence[_T]) -> tuple[Sequence[_T], Record]:
        """This page of a list, or its last if the list has shrunk, and which page that is."""
        number = max(1, min(self.number, -(-len(items) // self.size)))
        place = {"number": number, "size": self.size, "total": len(items)}
        return items[(number - 1) * self.size : number * self.size], place


def layer_record(key: Key) -> Record:
    """The parameters by which the page asks for a layer, and the words in which it names it."""
    op = OPS.get(key.op, OPS[EXPERTS])
    sizes = [(name, getattr(key, field)) for field, name in op.size_names.items()]
    rare = [
        getattr(key, field)
        for field in ("activation", "op", "routing", "variant")
        if getattr(key, field) != Key._field_defaults[field]
    ]
    return {
        "layer": {field: value for field, value in key._asdict().items() if field != "tokens"},
        "sizes": " ".join(f"{name}={size}" for name, size in sizes if size is not None),
        "kernel": ", ".join([key.target, key.dtype, *rare]),
    }


def row_record(entry: Entry) -> Record:
    copied = ("latency_us", "default_us", "floor_us", "created_at", "run_id")
    return {name: getattr(entry, name) for name in copied} | {
        "tokens": entry.key.tokens,
        "config": dict(brief_config(entry.key, entry.config)),
        "origin": entry.origin.value,
        "triton": entry.toolchain.triton,
        "release": release_of(entry),
    }


def former_winners(store: Store, key: Key) -> list[FormerWinner]:
    """Of the key's whole layer."""
    found = store.former_winners(key.device, experts=key.experts, ffn=key.ffn)
    return [past for past in found if past.entry.key.layer == key.layer]
