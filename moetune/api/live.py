"""The table in memory, following the database."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from moetune.db.misses import has_close
from moetune.db.store import Store
from moetune.spec import Key, device_id
from moetune.table import Table

POLL_S = 0.2

_log = logging.getLogger("moetune.service")


@dataclass(frozen=True)
class Snapshot:
    """The best configs at one revision of the database."""

    number: int = 0
    table: Table = field(default_factory=Table)
    # By device id, a revision since which that device's part has not changed.
    unchanged_since: Mapping[str, int] = field(default_factory=dict)
    history: int = 0  # grows when the database goes back, after which numbers mean other tables


class LiveTable:
    """`current` is replaced whole, so readers need no lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self.current = Snapshot()
        self.is_following = True
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            old, revision = self.current, self._store.revision()
            if revision == old.number:
                return
            if revision < old.number:  # restored from a backup
                old = Snapshot(history=old.history + 1)
            changes = self._store.changes_since(old.number)
            names = {e.key.device for e in changes.entries} | {d.name for d in changes.devices}
            self.current = Snapshot(
                changes.revision,
                old.table.updated(changes.entries, changes.devices),
                {**old.unchanged_since, **{device_id(name): changes.revision for name in names}},
                old.history,
            )

    def is_tuned(self, key: Key) -> bool:
        rows = self.current.table.layers.get(key.layer, ())
        return has_close(key.tokens, (entry.key.tokens for entry in rows))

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
                self.is_following = False
            else:
                if not self.is_following:
                    _log.info("database back")
                self.is_following = True
