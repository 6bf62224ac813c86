"""The dashboard's filter: from the text that is typed to the rows that it asks for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from moetune.errors import InputError
from moetune.ops import OPS
from moetune.spec import ACTIVATIONS, Entry, Key, Origin, Run, device_id
from moetune.table import Table
from moetune.table.series import MAX_TOKEN_RATIO
from moetune.targets import target_names
from moetune.targets.row_filter import has_value
from moetune.targets.table_owners import dtypes_called, parse_warning
from moetune.weights import dtype_name, dtypes

Value = int | str
SHIPPED = "shipped"  # no origin, but the page shows it as one

_SIZES = ("experts", "tokens", "hidden", "ffn", "top_k")
_QUALIFIERS = ("dtype", "activation", "target", "op", "routing", "variant")
_FIELDS = {
    **{field: field for field in (*_SIZES, *_QUALIFIERS, "origin", "device")},
    **{name.lower(): field for op in OPS.values() for field, name in op.size_names.items()},
    "t": "tokens",
    "topk": "top_k",
    "device_name": "device",
}
# A comma separates terms, unless a plain number follows it: that is one more value of the term.
_TERM = re.compile(
    r"(?:(?P<name>[^\s,=]+)\s*=\s*|(?P<top>top)-(?=[0-9]))"
    r"(?P<values>[^\s,]*(?:,\s*[0-9]+(?![^\s,]))*)"
    r"|(?P<word>[^\s,]+)"
)


@dataclass(frozen=True)
class Search:
    """What is asked for. A field may have several values, of which a row needs one."""

    device: str | None  # the whole name, as chosen from the list
    device_words: Sequence[str]  # each must be part of the name
    values: Mapping[str, Sequence[Value]]  # by a field of the key, or "origin"

    @classmethod
    def parse(cls, text: str, device: str | None, table: Table) -> "Search":
        """`table` tells what a bare word is, where only its own rows have that word."""
        values: dict[str, list[Value]] = defaultdict(list)
        terms = _file_terms(text) if ".json" in text else _typed_terms(text.lower(), table)
        for field, value in terms:
            if value not in values[field]:
                values[field].append(value)
        words = [device_id(str(word)) for word in values.pop("device", ())]
        return cls(device, words, dict(values))

    @property
    def is_typed(self) -> bool:
        return bool(self.device_words or self.values)

    def among_shipped(self) -> "Search":
        """The same search for shipped rows, all of which have the origin SHIPPED too."""
        if SHIPPED not in self.values.get("origin", ()):
            return self
        return replace(self, values={f: v for f, v in self.values.items() if f != "origin"})

    def has_device(self, name: str) -> bool:
        name = device_id(name)
        is_chosen = self.device is None or device_id(self.device) == name
        return is_chosen and all(word in name for word in self.device_words)

    def has_layer(self, key: Key) -> bool:
        return self.has_device(key.device) and all(
            any(serves(key, field, value) for value in values)
            for field, values in self.values.items()
            if field not in ("tokens", "origin")
        )

    def has_tokens(self, tokens: int) -> bool:
        """Whether a row at this token count could answer a lookup at one that is asked for."""
        asked = [int(value) for value in self.values.get("tokens", ())]
        return not asked or any(max(t, tokens) <= MAX_TOKEN_RATIO * min(t, tokens) for t in asked)

    def has_origin(self, origin: Origin) -> bool:
        return origin in self.values.get("origin", (origin,))

    def has_run(self, run: Run) -> bool:
        return self.has_layer(run.key(1)) and self.has_origin(run.origin)

    def rows_of(self, layer: Sequence[Entry]) -> Sequence[Entry]:
        if not layer or not self.has_layer(layer[0].key):
            return ()
        if "tokens" not in self.values and "origin" not in self.values:
            return layer
        return [
            row for row in layer if self.has_tokens(row.key.tokens) and self.has_origin(row.origin)
        ]


def serves(key: Key, field: str, value: Value) -> bool:
    # An imported row's variant is its folder, by which a lookup chooses too.
    return getattr(key, field) == value or (field != "variant" and has_value(key, field, value))


def _file_terms(text: str) -> Iterator[tuple[str, Value]]:
    """Of a pasted file name or warning, whose commas and brackets are an engine's own."""
    table = parse_warning(text)
    yield from (("device", table.device), ("experts", table.experts), ("ffn", table.ffn))
    yield from (("dtype", dtype) for dtype in table.dtypes)


def _typed_terms(text: str, table: Table) -> Iterator[tuple[str, Value]]:
    for term in _TERM.finditer(text):
        if word := term["word"]:
            field, words = _field_of_word(word, table), [word]
        else:
            field = "top_k" if term["top"] else _field_named(term["name"])
            words = term["values"].split(",")
        for word in filter(None, map(str.strip, words)):  # "E=" is a term still being typed
            yield from ((field, value) for value in _values(field, word))


def _field_named(name: str) -> str:
    if name not in _FIELDS:
        known = ", ".join(("E", "T", "H", "F", "N", "top-k", *_QUALIFIERS, "origin", "device"))
        raise InputError(f"the filter has no {name}=; it takes {known}")
    return _FIELDS[name]


def _field_of_word(word: str, table: Table) -> str:
    known = {
        "origin": [SHIPPED, *Origin],
        "target": target_names(),
        "activation": ACTIVATIONS,
        "op": OPS,
        "variant": [variant for op in OPS.values() for variant in op.variants],
    }
    if dtype_name(word) in dtypes() or dtypes_called(word):
        return "dtype"
    for field in ("origin", *_QUALIFIERS):
        stored = (getattr(key, field, None) for key in table.layers)
        if word in known.get(field, ()) or word in stored:
            return field
    return "device"


def _values(field: str, word: str) -> list[Value]:
    if field == "dtype":  # an engine's word may be a stored dtype, and also stand for some of ours
        return [dtype_name(word), *dtypes_called(word)]
    if field not in _SIZES:
        return [word]
    if not re.fullmatch(r"[1-9][0-9]{0,9}", word):
        raise InputError(f"{word!r} is no size: write a whole number, with no thousands separator")
    return [int(word)]
