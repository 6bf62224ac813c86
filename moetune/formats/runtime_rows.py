"""What a runtime needs of a table, or of the changes to one, as JSON lines.

A head line is followed by a line for each layer, and by an end line. A row keeps its config,
origin, time and toolchain, and none of its other evidence. Lines are read one by one, so that a
large table never holds the interpreter lock for long.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeInt, StrictBool, StrictStr

from moetune.errors import InputError
from moetune.formats.record_fields import (
    ConfigFields,
    Experts,
    OptionalName,
    OptionalWord,
    Positive,
    Record,
    Tokens,
    Width,
    Word,
    validate,
)
from moetune.formats.records import TOOLCHAIN_FIELDS, ToolchainRecord
from moetune.spec import Config, Entry, Key, Origin, Toolchain
from moetune.spec.bulk import collector_paused
from moetune.table import Table
from moetune.table.verdicts import brief_config

MEDIA_TYPE = "application/x-ndjson"
END = '"end"\n'

Role = Literal["best", "removed", "withdrawn"]
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Rows(NamedTuple):
    """A whole table; or with `since`, what has changed after that snapshot."""

    best: Sequence[Entry]
    removed: Sequence[Entry] = ()
    withdrawn: Sequence[Entry] | None = None  # all of them; None if they are as before
    since: int | None = None

    @property
    def size(self) -> int:
        return len(self.best) + len(self.removed) + len(self.withdrawn or ())

    def applied_to(self, table: Table) -> Table:
        return table.updated(self.best, (), self.removed, self.withdrawn)


class Head(Record):
    format: Literal["moetune-runtime-rows"]
    format_version: Literal[1]
    since: NonNegativeInt | None
    lists_withdrawn: StrictBool
    # A copy on disk says here what HTTP says in headers.
    etag: StrictStr = ""
    database: StrictStr = ""
    snapshot: NonNegativeInt | None = None


class _Layer(Record):
    role: Role
    # A key's fields but for its token count.
    key: tuple[
        OptionalName, Experts, Width | None, Width, Experts | None,
        Word, Word, Word, Word, Word, OptionalWord,
    ]  # fmt: skip
    configs: list[ConfigFields]
    toolchains: list[ToolchainRecord]
    # The token count, positions in `configs` and `toolchains`, the origin and the time.
    rows: list[tuple[Tokens, NonNegativeInt, NonNegativeInt, Word, Positive | None]]

    def read(self) -> list[Entry]:
        device, experts, *qualifiers, variant = self.key
        rest: list[Any] = [*qualifiers, variant or ""]
        toolchains = [toolchain.read() for toolchain in self.toolchains]
        try:
            return [
                Entry(
                    Key(device or "", experts, tokens, *rest),
                    self.configs[config],
                    Origin.named(origin),
                    latency_us,
                    toolchain=toolchains[toolchain],
                )
                for tokens, config, toolchain, origin, latency_us in self.rows
            ]
        except IndexError:
            raise InputError("a row names a config or a toolchain that its line lacks") from None


def head_line(since: int | None, lists_withdrawn: bool, **notes: object) -> str:
    head = {"format": "moetune-runtime-rows", "format_version": 1}
    return _to_json(head | {"since": since, "lists_withdrawn": lists_withdrawn} | notes) + "\n"


def layer_line(rows: Sequence[Entry], role: Role = "best") -> str:
    configs: dict[Config, int] = {}
    toolchains: dict[Toolchain, int] = {}
    cells = [
        (
            row.key.tokens,
            configs.setdefault(row.config, len(configs)),
            toolchains.setdefault(row.toolchain, len(toolchains)),
            row.origin.value,
            row.latency_us,
        )
        for row in rows
    ]
    key = rows[0].key
    line = {
        "role": role,
        "key": [key.device, key.experts, *key[3:]],
        "configs": [dict(brief_config(key, config)) for config in configs],
        "toolchains": [
            {name: getattr(one, name) for name in TOOLCHAIN_FIELDS} for one in toolchains
        ],
        "rows": cells,
    }
    return _to_json(line) + "\n"


def layer_lines(rows: Iterable[Entry], role: Role) -> Iterator[str]:
    layers = defaultdict[tuple[object, ...], list[Entry]](list)
    for row in rows:
        layers[row.key[:2], row.key[3:]].append(row)
    return (layer_line(layer, role) for layer in layers.values())


def to_lines(rows: Rows, **notes: object) -> Iterator[str]:
    yield head_line(rows.since, rows.withdrawn is not None, **notes)
    yield from layer_lines(rows.best, "best")
    yield from layer_lines(rows.removed, "removed")
    yield from layer_lines(rows.withdrawn or (), "withdrawn")
    yield END


def read_head(line: bytes) -> Head:
    return validate(Head, json.loads(line))


@collector_paused()
def from_lines(lines: Iterable[bytes]) -> tuple[Head, Rows]:
    """Raises ValueError or RecursionError if they are damaged or cut short."""
    rest = iter(lines)
    head, end = read_head(next(rest, b"")), END.encode()
    found: dict[Role, list[Entry]] = {"best": [], "removed": [], "withdrawn": []}
    for line in rest:
        if line == end:
            withdrawn = found["withdrawn"] if head.lists_withdrawn else None
            return head, Rows(found["best"], found["removed"], withdrawn, head.since)
        layer = validate(_Layer, json.loads(line))
        found[layer.role] += layer.read()
    raise InputError("it is cut short")
