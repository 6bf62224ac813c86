"""The rows that came with the package, from which a lookup answers where the store has none."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from moetune.spec import Config, Entry, Key
from moetune.table import Table
from moetune.table.shipped import shipped_rows
from moetune.table.verdicts import brief_config

_read_once = cache(shipped_rows)


@lru_cache(maxsize=1)
def shipped_layers(withdrawn: frozenset[tuple[Key, Config]]) -> Mapping[Key, Sequence[Entry]]:
    """As `Table.layers`, without the rows of `Table.withdrawn_configs`."""
    return Table(
        row
        for row in _read_once()
        if (row.key.identity, brief_config(row.key, row.config)) not in withdrawn
    ).layers
