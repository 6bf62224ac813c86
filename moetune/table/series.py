"""Rows that differ only in their token count, and the choice among such series."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from moetune.errors import AmbiguousKeyError
from moetune.spec import LAYOUTS, UNORDERED, Device, Entry, Key
from moetune.spec.versions import release
from moetune.table.query import Query

# A config tuned at T serves token counts from T / 2 to 2 T. Further off, the best tile differs.
MAX_TOKEN_RATIO = 2

# In the order in which omitted qualifiers are settled. Top-k has no default.
_DEFAULTS = {
    "op": ("experts",),
    "target": ("native",),
    "dtype": ("bf16",),
    "activation": ("silu",),
    "routing": ("uniform",),
    "variant": ("", LAYOUTS[0]),  # of a layer, and of a GEMM
    "top_k": (None,),
}


class Series:
    """The rows of one device, layer and set of qualifiers, by ascending token count."""

    __slots__ = ("checked_on", "entries", "key", "tokens")

    def __init__(self, entries: Iterable[Entry]) -> None:
        by_tokens = {entry.key.tokens: entry for entry in entries}
        self.tokens = sorted(by_tokens)
        self.entries = [by_tokens[tokens] for tokens in self.tokens]
        self.key = self.entries[0].key
        # For each row, the last device found able to run it, to spare the lookup that check.
        self.checked_on: list[Device | None] = [None] * len(self.tokens)

    def near(self, tokens: int) -> Iterable[int]:
        """Indices of the rows within the ratio, closest first; of two equally close, the larger."""
        first = bisect_left(self.tokens, tokens / MAX_TOKEN_RATIO)
        last = bisect_right(self.tokens, tokens * MAX_TOKEN_RATIO)
        above = bisect_left(self.tokens, tokens)
        below = above - 1
        while below >= first or above < last:
            if below < first or (
                above < last and self.tokens[above] * self.tokens[below] <= tokens * tokens
            ):
                yield above
                above += 1
            else:
                yield below
                below -= 1


def choose_tuned(stored: Sequence[Series], query: Query) -> Series | None:
    """The series meant by a query, among those of its own device, E, H and F."""
    if query.variant is None:  # such rows are given only to those who ask for them
        stored = [series for series in stored if series.key.variant != UNORDERED]
    for name in _DEFAULTS:
        if (value := getattr(query, name)) is not None:
            stored = [series for series in stored if getattr(series.key, name) == value]
    if len(stored) > 1:
        stored = _prefer_defaults(stored, _DEFAULTS)
        _refuse_several(stored, _DEFAULTS)
    return stored[0] if stored else None


def choose_imported(stored: Sequence[Series], query: Query, triton: str | None) -> Series | None:
    """The engine's table meant by a query. Such tables name no H, top-k, activation or routing."""
    stored = [series for series in stored if _serves(series.key, query)]
    if len(stored) > 1:
        stored = _prefer_defaults(stored, ("target", "dtype"))
        _refuse_several(stored, ("target", "dtype"))

    def preference(series: Series) -> tuple[object, ...]:
        # As SGLang does: the running Triton's table, else the newest.
        version = release(series.key.variant)
        return version == release(triton), version

    return max(stored, key=preference, default=None)


def _serves(key: Key, query: Query) -> bool:
    # The engines keep one file for both 16-bit types.
    dtype = "bf16" if query.dtype == "fp16" else query.dtype
    return (
        query.target in (None, key.target)
        and key.op == (query.op or "experts")
        and query.variant in (None, key.variant)
        and (dtype is None or key.dtype in (dtype, query.dtype))
    )


def _prefer_defaults(stored: Sequence[Series], names: Iterable[str]) -> Sequence[Series]:
    for name in names:
        stored = [s for s in stored if getattr(s.key, name) in _DEFAULTS[name]] or stored
    return stored


def _refuse_several(stored: Sequence[Series], names: Iterable[str]) -> None:
    differing = [name for name in names if len({getattr(s.key, name) for s in stored}) > 1]
    if differing:
        choices = {" ".join(f"{n}={getattr(s.key, n)}" for n in differing) for s in stored}
        raise AmbiguousKeyError(
            f"several stored configs fit this key ({'; '.join(sorted(choices))}): "
            f"give {' and '.join(differing)} to choose one"
        )
