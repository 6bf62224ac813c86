"""The table in memory, following the database."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from moetune.db.misses import has_close
from moetune.db.store import Changes, Store
from moetune.errors import MoetuneError
from moetune.spec import Entry, Key, device_id
from moetune.table import Table
from moetune.table.verdicts import why_unusable

POLL_S = 0.2

_log = logging.getLogger("moetune.service")


@dataclass(frozen=True)
class Snapshot:
    """The best configs at one state of the database."""

    number: int = 0
    table: Table = field(default_factory=Table)
    # By device id, a snapshot number since which that device's part has not changed.
    unchanged_since: Mapping[str, int] = field(default_factory=dict)
    history: int = 0  # grows whenever the table is loaded afresh, as after a restore
    # The database's. A caller's snapshot number is a base for changes only under the same identity.
    identity: str = ""


def _advanced(old: Snapshot, changes: Changes) -> Snapshot:
    table = old.table.updated(changes.entries, changes.devices, changes.removed, changes.withdrawn)
    rows = [*changes.entries, *changes.removed]
    if changes.withdrawn is not None:
        rows += set(table.withdrawn).symmetric_difference(old.table.withdrawn)
    names = {row.key.device for row in rows} | {device.name for device in changes.devices}
    since = {**old.unchanged_since, **{device_id(name): changes.snapshot for name in names}}
    return Snapshot(changes.snapshot, table, since, old.history, changes.identity)


class LiveTable:
    """`current` is replaced whole, so readers need no lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self.current = Snapshot()
        self.error: str | None = None  # why the last poll of the database failed, if it did
        self.refresh()

    @property
    def is_following(self) -> bool:
        return self.error is None

    def refresh(self) -> None:
        with self._lock:
            old, identity = self.current, self._store.identity()
            number = self._store.snapshot_number()
            if (identity, number) == (old.identity, old.number):
                return
            if identity == old.identity and number < old.number:  # put back by hand
                with suppress(MoetuneError):  # a replica cannot write, and hands out no new numbers
                    self._store.renumber()
                identity = self._store.identity()
            if identity != old.identity or number < old.number:
                old = Snapshot(history=old.history + bool(old.identity))
            changes = self._store.changes_since(old.number)
            if changes.identity == identity:  # else restored just now: the next poll loads it
                self.current = _advanced(old, changes)

    def is_tuned(self, key: Key) -> bool:
        """Whether a row that can be used is stored at, or close to, this token count."""
        return any(self._why_unusable(row) is None for row in self._close_rows(key))

    def why_blocked(self, key: Key) -> str | None:
        """Why the row that holds this key's place cannot be used, if there is such a row."""
        for row in self._close_rows(key):
            if row.key.tokens == key.tokens and (why := self._why_unusable(row)):
                return f"the stored row stays, and is not usable: {why}"
        withdrawn = (row.key.identity for row in self.current.table.withdrawn)
        if key.identity in withdrawn and not self.is_tuned(key):
            return "tuning gave nothing but a config that was withdrawn"
        return None

    def _close_rows(self, key: Key) -> list[Entry]:
        rows = self.current.table.layers.get(key.layer, ())
        return [row for row in rows if has_close(key.tokens, [row.key.tokens])]

    def _why_unusable(self, row: Entry) -> str | None:
        if not row.origin.is_known:
            return f"its origin, {row.origin}, is unknown"
        device = self.current.table.find_device(row.key.device)
        return why_unusable(row.config, device, row.key) if device else None

    @contextmanager
    def following(self) -> Iterator[None]:
        stop = threading.Event()
        threading.Thread(target=self._follow, args=(stop,), daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _follow(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_S):
            try:
                self.refresh()
            except Exception as error:  # lookups go on from memory, and /healthz tells
                if self.is_following:
                    _log.error("database lost", extra={"fields": {"error": str(error)}})
                self.error = str(error) if isinstance(error, MoetuneError) else "see the log"
            else:
                if not self.is_following:
                    _log.info("database back")
                self.error = None
