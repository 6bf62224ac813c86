"""Which config an op uses: the source's, else a shipped table's, else the default rule's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from moetune.errors import MoetuneError
from moetune.runtime import forks
from moetune.runtime.sources import FixedSource, Source, log, open_source, printable
from moetune.spec import Config, Device, Key, Shape
from moetune.table import Table
from moetune.table.answers import look_up, under_any_routing
from moetune.table.query import Match, Query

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
    miss: Key | None  # what the source should tune or re-time: it has no exact, fresh row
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
        with forks.opening_source:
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
        query = Query.of(device.name, shape, tokens)
        stored_lookup = partial(under_any_routing, preferred=self._routing)
        answer = look_up(table, query, None, device, stored_lookup)
        source = SHIPPED if answer.shipped else self.name if answer.entry else DEFAULT_RULE
        # A shipped row, or the ordered layer's, only stands in: the source still lacks its own.
        is_own = answer.entry and not answer.shipped and answer.entry.key.variant == shape.variant
        is_settled = is_own and answer.match == "exact" and not answer.stale
        miss = None if is_settled else Key.of(device.name, shape, tokens)
        tuned_at = answer.entry.key.tokens if answer.entry else None
        return Resolution(
            answer.config, answer.match, source, answer.stale, answer.reason, miss, tuned_at
        )
