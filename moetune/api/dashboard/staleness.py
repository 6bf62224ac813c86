"""Which rows are stale: `why_stale`'s verdicts, kept from one refresh of the page to the next."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from moetune.spec import Entry, Key, Toolchain
from moetune.table.verdicts import why_stale
from moetune.table.vocabulary import known_target


class Staleness:
    """Under the service's own installation, as `list --stale` judges, or with another Triton."""

    def __init__(self, triton: str) -> None:
        self._triton = triton
        self._judged: dict[Key, tuple[Sequence[Entry], list[str]]] = {}

    def of_layer(self, rows: Sequence[Entry]) -> list[str]:
        """What has changed since each row was measured; empty for a row that is not stale."""
        if not rows:
            return []
        layer = rows[0].key.layer
        last = self._judged.get(layer)
        # The page asks every few seconds, there may be 100,000 rows, and a push changes few.
        if last is None or last[0] != rows:
            toolchain = self._toolchain(layer.target)
            last = rows, [", ".join(why_stale(row, toolchain)) for row in rows]
            self._judged[layer] = last
        return last[1]

    def _toolchain(self, target_name: str) -> Toolchain | None:
        if (target := known_target(target_name)) is None:
            return None
        installed = target.toolchain()
        return replace(installed, triton=self._triton or installed.triton)


@lru_cache(maxsize=2)
def staleness_under(triton: str) -> Staleness:
    return Staleness(triton)
