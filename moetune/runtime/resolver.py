"""Which config an op uses: the source's, else a shipped table's, else the default rule's."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from moetune.errors import AmbiguousKeyError, MoetuneError
from moetune.runtime.shipped import shipped_table
from moetune.runtime.sources import FixedSource, Source, log, open_source, printable
from moetune.spec import Config, Device, Key, Shape
from moetune.table import Table
from moetune.table.query import Answer, Match, Query

SHIPPED = "shipped table"
DEFAULT_RULE = "default rule"


@dataclass(frozen=True, slots=True)
class Resolution:
    """The config for one call of an op, and how it was chosen."""

    config: Config
    match: Match
    source: str  # the configured location, "shipped table" or "default rule"
    stale: bool
    reason: str
    miss: Key | None  # what the source should tune, unless it has an exact row
    tuned_at: int | None = None  # the token count of the row, if the config is a row's


class Resolver:
    """Answers from one source. None is the local database; `routing` is the profile to prefer."""

    def __init__(
        self,
        location: str | None = None,
        routing: str | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = printable(location)
        self._location = location
        self._routing = routing
        self._on_change = on_change
        self._sources: dict[Device, Source] = {}
        self._opening = threading.Lock()

    @classmethod
    def read_once(cls, location: str | None, device: Device, routing: str | None = None) -> Self:
        """A resolver on the device's table as it is now. A service is not followed."""
        resolver = cls(location, routing)
        resolver.open(device).close()
        return resolver

    def is_open(self, device: Device) -> bool:
        return device in self._sources

    def open(self, device: Device, *, strict: bool = True) -> Source:
        """Read the device's table, once. Unless `strict`, a failure gives an empty table."""
        with self._opening:
            if device not in self._sources:
                try:
                    self._sources[device] = open_source(self._location, device, self._on_change)
                except MoetuneError as error:
                    if strict:
                        raise
                    log.warning("moetune: %s; using shipped tables and the default rule", error)
                    self._sources[device] = FixedSource(Table(), str(error))
            return self._sources[device]

    def close(self) -> None:
        for source in self._sources.values():
            source.close()

    def resolve(self, device: Device, shape: Shape, tokens: int) -> Resolution:
        """Look in what has been opened. Touches neither the network nor a database."""
        table = self._sources[device].table if self.is_open(device) else Table()
        answer = _lookup(table, device, shape, tokens, self._routing)
        miss = None if answer.match == "exact" else Key.of(device.name, shape, tokens)
        source = self.name
        if answer.match == "default":
            shipped = _lookup(shipped_table(device.name), device, shape, tokens, None)
            found = shipped.match != "default"
            answer, source = (shipped, SHIPPED) if found else (answer, DEFAULT_RULE)
        untuned = answer.match == "default"
        if shape.unordered and untuned and not answer.config.get("down_scatter"):
            # The rule makes no use of the freedom here, so the ordered layer's rows are better.
            return replace(self.resolve(device, shape.in_variant(shape.ep_size), tokens), miss=miss)
        tuned_at = answer.entry.key.tokens if answer.entry else None
        return Resolution(
            answer.config, answer.match, source, answer.stale, answer.reason, miss, tuned_at
        )


def _lookup(table: Table, device: Device, shape: Shape, tokens: int, routing: str | None) -> Answer:
    try:
        query = Query.of(device.name, shape, tokens, routing=routing)
        answer = table.lookup(query, device=device)
    except AmbiguousKeyError:
        # Several profiles, none of them uniform. Any is likelier to suit than no measurement.
        profiles = {e.key.routing for e in table.entries if e.key.experts == shape.experts}
        answers = [
            table.lookup(Query.of(device.name, shape, tokens, routing=name), device=device)
            for name in sorted(profiles)
        ]
        return min(answers, key=lambda found: ("exact", "nearest", "default").index(found.match))
    if answer.match == "default" and routing is not None:
        return _lookup(table, device, shape, tokens, None)
    return answer
