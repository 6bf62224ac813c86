"""Rows that differ only in their token count, and the choice among such series."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from moetune.errors import AmbiguousKeyError
from moetune.ops import OPS
from moetune.spec import Device, Entry, Key, Shape, Toolchain
from moetune.spec.shape import MAX_EP_SIZE, layer_variant
from moetune.spec.versions import release
from moetune.table.query import Query
from moetune.table.toolchains import preference, release_of
from moetune.table.verdicts import runnable_shape, why_unusable
from moetune.table.vocabulary import is_engine_key, is_known
from moetune.targets import get_target
from moetune.targets.row_filter import has_value
from moetune.weights import BF16, FP16

# A config tuned at T serves token counts from T / 2 to 2 T. Further off, the best tile differs.
MAX_TOKEN_RATIO = 2

# In the order in which omitted qualifiers are settled. An omitted op is always the default one.
QUALIFIERS = ("target", "dtype", "activation", "routing", "variant", "top_k")
_RANK_VARIANTS = {layer_variant(ep_size) for ep_size in range(2, MAX_EP_SIZE + 1)}
_KEPT_ORDERS = 8  # a service's callers may name any Triton


class Series:
    """The rows of one device, layer and set of qualifiers, by ascending token count.

    A token count has a row for each Triton release. The last is the one for a caller whose Triton
    is unknown, and so the one that the first release keeps when it reads them from a file.
    """

    __slots__ = (
        "_checked_on", "_known", "_orders", "_shape", "_staleness", "entries", "key", "tokens",
    )  # fmt: skip

    def __init__(self, entries: Iterable[Entry]) -> None:
        by_slot = {(entry.key.tokens, release_of(entry)): entry for entry in entries}
        self.entries = [by_slot[slot] for slot in sorted(by_slot)]
        self.tokens = [entry.key.tokens for entry in self.entries]
        # Where token counts repeat: for each caller's Triton, the indices with its choices first.
        self._orders: dict[str | None, list[int]] | None = None
        if len(set(self.tokens)) < len(self.tokens):
            self._orders = {}
            self.entries.sort(key=lambda entry: (entry.key.tokens, preference(entry, None)))
        self.key = self.entries[0].key
        # For each row, the last device found able to run it, to spare the lookup that check.
        self._checked_on: list[Device | None] = [None] * len(self.tokens)
        # For each row, the last toolchain that it was held against, and what had changed.
        self._staleness: list[tuple[Toolchain | None, str] | None] = [None] * len(self.tokens)
        self._shape: Shape | str | None = None  # `runnable_shape`, which all the rows share
        self._known = False

    def is_known(self) -> bool:
        """Whether any row can be used here. A no is not kept, since registries may yet grow."""
        if not self._known:
            self._known = is_known(self.key) and any(row.origin.is_known for row in self.entries)
        return self._known

    def why_unusable(self, index: int, device: Device, asked: Key) -> str | None:
        """Why the device cannot run a row that is known here, for the key that was asked."""
        if self._checked_on[index] is device:
            return None
        config = self.entries[index].config
        if is_engine_key(self.key):
            # The verdict depends on the caller's layer, and `variant` is only the file's folder.
            return why_unusable(config, device, asked._replace(variant=""))
        target = get_target(self.key.target)
        shape = self._shape = self._shape or runnable_shape(target, self.key)
        why = shape if isinstance(shape, str) else target.why_illegal(config, device, shape)
        if not why:
            self._checked_on[index] = device
        return why

    def why_stale(self, index: int, toolchain: Toolchain | None) -> str:
        """What has changed since a row that is known here was measured; empty if nothing has."""
        last = self._staleness[index]
        if last is None or last[0] != toolchain:
            changes = get_target(self.key.target).why_stale(self.entries[index], toolchain)
            last = self._staleness[index] = toolchain, ", ".join(changes)
        return last[1]

    def near(self, tokens: int, triton: str | None) -> Iterable[int]:
        """Indices of the rows within the ratio, closest first; of two equally close, the larger.

        The rows of one token count come in the order in which this Triton prefers them.
        """
        if self._orders is None:
            return self._near(tokens)
        if (order := self._orders.get(triton)) is None:
            if len(self._orders) >= _KEPT_ORDERS:
                self._orders.clear()
            ranks = [(-row.key.tokens, preference(row, triton)) for row in self.entries]
            order = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True)
            self._orders[triton] = order
        counts = dict.fromkeys(self.tokens[index] for index in self._near(tokens))
        return [
            index
            for count in counts
            for index in order[bisect_left(self.tokens, count) : bisect_right(self.tokens, count)]
        ]

    def _near(self, tokens: int) -> Iterable[int]:
        above = bisect_left(self.tokens, tokens)
        below = above - 1
        if above < len(self.tokens) and self.tokens[above] == tokens:
            yield above  # most lookups end here, and need no bounds
            above += 1
        first = bisect_left(self.tokens, tokens / MAX_TOKEN_RATIO)
        last = bisect_right(self.tokens, tokens * MAX_TOKEN_RATIO)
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
    """The series meant by a query, among those of its own device, op, E, H and F."""
    stored = [series for series in stored if series.is_known() and _fits(series.key, query)]
    if len(stored) > 1:
        stored = _prefer_defaults(stored, QUALIFIERS)
        _refuse_several(stored, QUALIFIERS)
    return stored[0] if stored else None


def _fits(key: Key, query: Query) -> bool:
    """Whether the key has each of the `QUALIFIERS` that the query gives. A loop is much slower."""
    variant = query.variant
    if variant is None and (op := OPS[key.op]).variants_change_results:
        variant = op.variants[0]
    return (
        variant in (None, key.variant)
        and query.target in (None, key.target)
        and query.dtype in (None, key.dtype)
        and query.activation in (None, key.activation)
        and query.routing in (None, key.routing)
        and query.top_k in (None, key.top_k)
    )


def choose_imported(stored: Sequence[Series], query: Query, triton: str | None) -> Series | None:
    """The engine's table meant by a query. Such tables name no H, top-k, activation or routing."""
    stored = [series for series in stored if _serves(series.key, query) and series.is_known()]
    if len(stored) > 1:
        stored = _prefer_defaults(stored, ("target", "dtype"))
        _refuse_several(stored, ("target", "dtype"))

    def rank(series: Series) -> tuple[object, ...]:
        # As SGLang does: the running Triton's table, else the newest.
        version = release(series.key.variant)
        return version == release(triton), version

    return max(stored, key=rank, default=None)


def _serves(key: Key, query: Query) -> bool:
    # The engines keep one file for both 16-bit types.
    dtype = BF16.name if query.dtype == FP16.name else query.dtype
    # They also keep one for a rank's E, however many ranks share the routes.
    variant = None if query.variant in _RANK_VARIANTS else query.variant
    return (
        query.target in (None, key.target)
        and variant in (None, key.variant)
        and (dtype is None or key.dtype in (dtype, query.dtype) or has_value(key, "dtype", dtype))
    )


def _prefer_defaults(stored: Sequence[Series], names: Iterable[str]) -> Sequence[Series]:
    for name in names:
        stored = [s for s in stored if getattr(s.key, name) == _default(s.key, name)] or stored
    return stored


def _default(key: Key, name: str) -> str | None:
    """Top-k has none."""
    return OPS[key.op].variants[0] if name == "variant" else Key._field_defaults.get(name)


def _refuse_several(stored: Sequence[Series], names: Iterable[str]) -> None:
    differing = [name for name in names if len({getattr(s.key, name) for s in stored}) > 1]
    if differing:
        choices = {" ".join(f"{n}={getattr(s.key, n)}" for n in differing) for s in stored}
        raise AmbiguousKeyError(
            f"several stored configs fit this key ({'; '.join(sorted(choices))}): "
            f"give {' and '.join(differing)} to choose one"
        )
