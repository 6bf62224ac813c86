"""The answer that the command, the service and the ops all give.

It is a stored row's, else a shipped row's, else the default rule's.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from moetune.errors import AmbiguousKeyError, InputError
from moetune.spec import Config, Device, Key, Toolchain
from moetune.spec.shape import UNORDERED
from moetune.table.lookup import Table
from moetune.table.query import Answer, Query
from moetune.table.shipped import shipped_table
from moetune.table.verdicts import assumed_shape, brief_config
from moetune.targets import get_target
from moetune.weights import dtypes

StoredLookup = Callable[[Table, Query, Toolchain | None, Device | None], Answer]


def look_up(
    table: Table,
    query: Query,
    toolchain: Toolchain | None = None,
    device: Device | None = None,
    stored_lookup: StoredLookup = Table.lookup,
) -> Answer:
    """As `Table.lookup`, with what stands in where the table has nothing."""
    answer = stored_lookup(table, query, toolchain, device)
    if answer.match != "default":
        return answer
    key = answer.key
    if by_file := by_packed_width(query):
        with suppress(InputError):  # without a row, no default rule takes the file's dtype
            if (found := stored_lookup(table, by_file, toolchain, device)).entry:
                return replace(found, key=key._replace(variant=found.key.variant))
    if shipped := _from_shipped(table, query, key, toolchain, device):
        return shipped
    if key.variant.endswith(UNORDERED) and not answer.config.get("down_scatter"):
        # The rule makes no use of the freedom here, so the ordered layer's rows are better.
        shape = assumed_shape(key)
        variant = shape.in_variant(shape.ep_size).variant or None
        ordered = replace(query, target=key.target, variant=variant)
        found = look_up(table, ordered, toolchain, device, stored_lookup)
        asked = found.key._replace(variant=key.variant)
        return replace(found, key=asked, reason=f"{found.reason}; as for the ordered layer")
    return answer


def by_packed_width(query: Query) -> Query | None:
    """The query for an imported file whose name counts packed weights, as SGLang's int4 does."""
    files = get_target(query.target).table_files if query.target else None
    if files is None or query.dtype not in dtypes():
        return None
    ffn, dtype = files.imported_as(query.ffn, query.dtype)
    return None if ffn == query.ffn else replace(query, ffn=ffn, dtype=dtype, variant=None)


def under_any_routing(
    table: Table,
    query: Query,
    toolchain: Toolchain | None,
    device: Device | None,
    preferred: str | None = None,
) -> Answer:
    """A row of the preferred routing profile, else of any: each beats no measurement."""

    def under(routing: str | None) -> Answer:
        return table.lookup(replace(query, routing=routing), toolchain, device)

    if preferred is not None and (answer := under(preferred)).match != "default":
        return answer
    try:
        return under(None)
    except AmbiguousKeyError:  # several profiles, none of them uniform
        profiles = {row.key.routing for row in table.entries if row.key.experts == query.experts}
        answers = map(under, sorted(profiles))
        return min(answers, key=lambda found: (found.entry is None, found.match != "exact"))


def _from_shipped(
    table: Table, query: Query, key: Key, toolchain: Toolchain | None, device: Device | None
) -> Answer | None:
    """`key` has the qualifiers as the table's own rows, or the defaults, have settled them."""
    shipped = shipped_table(key.device)
    if not shipped.has_layer(key):
        return None
    if table.withdrawn:
        shipped = _without(shipped, table.withdrawn_configs)
    settled = replace(
        query,
        dtype=key.dtype,
        activation=key.activation,
        target=key.target,
        top_k=key.top_k,
        variant=key.variant or None,
    )
    answer = shipped.lookup(settled, toolchain, device or table.find_device(key.device))
    if answer.match == "default":
        return None
    return replace(answer, reason=f"shipped with moetune: {answer.reason}", shipped=True)


@lru_cache(maxsize=8)
def _without(shipped: Table, withdrawn: frozenset[tuple[Key, Config]]) -> Table:
    gone = [
        row
        for row in shipped.entries
        if (row.key.identity, brief_config(row.key, row.config)) in withdrawn
    ]
    return shipped.updated((), removed=gone)
