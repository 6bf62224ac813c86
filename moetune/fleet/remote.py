"""A service's store, with the methods of `Store` that the upkeep commands use."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from moetune.db.results import Outcome
from moetune.db.winners import batches
from moetune.errors import InputError, MoetuneError, UnknownDeviceError
from moetune.fleet.service import RefusedError, Service
from moetune.formats.json_table import from_document
from moetune.formats.records import entry_from_record, entry_to_record, run_from_record
from moetune.runtime.client import split_url
from moetune.spec import Entry, Key, Run
from moetune.spec.devices import find_device
from moetune.table import Table
from moetune.table.history import Fate, FormerWinner, Rollback

_T = TypeVar("_T")


class RemoteStore:
    """Reads need no token. `url` may pin a snapshot, of which only the table can be read."""

    exists = True

    def __init__(self, url: str, token: str | None) -> None:
        self.name, self._pinned = split_url(url)
        self._service = Service(url, token, needs_token=False)
        self._tables: dict[str | None, Table] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.close()

    def table(
        self, device: str | None = None, *, experts: int | None = None, ffn: int | None = None
    ) -> Table:
        try:
            whole = self._download(device)
        except UnknownDeviceError:
            return Table()
        rows = [
            row
            for row in whole.entries
            if experts in (None, row.key.experts) and ffn in (None, row.key.ffn)
        ]
        return Table(rows, whole.devices, whole.withdrawn)

    def check_device(self, name: str) -> None:
        if find_device(name) is None:
            self._download(name)

    def device_names(self) -> list[str]:
        return list(self._download(None).device_names)

    def runs(self, device: str | None = None) -> list[Run]:
        return self._each(self._get("/v1/runs", device=device), "runs", run_from_record)

    def former_winners(
        self, device: str | None = None, *, experts: int | None = None, ffn: int | None = None
    ) -> list[FormerWinner]:
        def read(record: Any) -> FormerWinner:
            return FormerWinner(entry_from_record(record), Fate(record["fate"]), record["barred"])

        answer = self._get("/v1/history", device=device, experts=experts, ffn=ffn)
        return self._each(answer, "entries", read)

    def rollback(self, keys: Iterable[Key | Entry]) -> list[Rollback]:
        def read(pair: Any) -> Rollback:
            return Rollback(entry_from_record(pair["old"]), entry_from_record(pair["new"]))

        chosen = list(keys)
        rows = [one for one in chosen if isinstance(one, Entry)]
        wanted = {one.identity for one in chosen if isinstance(one, Key)}
        held = (row for table in self._tables.values() for row in table.entries)
        of_keys = {row.key.identity: row for row in held if row.key.identity in wanted}
        by_row = self._post("/v1/rollback", rows, "rolled_back", read)
        return by_row + self._post("/v1/rollback", of_keys.values(), "rolled_back", read, True)

    def withdraw(self, entries: Iterable[Entry]) -> list[Entry]:
        return self._post("/v1/withdraw", entries, "withdrawn", entry_from_record)

    def allow(self, entries: Iterable[Entry]) -> list[Outcome]:
        return self._post("/v1/allow", entries, "outcomes", Outcome)

    def _download(self, device: str | None) -> Table:
        if device not in self._tables:
            asked = {"device": device, "rows": "all", "snapshot": self._pinned}
            try:
                document = self._service.get("/v1/table", asked)
            except RefusedError as error:
                is_unknown = error.kind == UnknownDeviceError.__name__
                raise (UnknownDeviceError(str(error)) if is_unknown else error) from None
            self._tables[device] = from_document(document)
        return self._tables[device]

    def _get(self, path: str, **parameters: object) -> dict[str, Any]:
        self._check_not_pinned()
        return self._service.get(path, parameters)

    def _post(
        self,
        path: str,
        entries: Iterable[Entry],
        field: str,
        read: Callable[[Any], _T],
        by_key: bool = False,
    ) -> list[_T]:
        """A batch at a time, and each only once: a second rollback would go further back."""
        self._check_not_pinned()
        done: list[_T] = []
        for batch in batches(entries):
            body = {"entries": [entry_to_record(entry) for entry in batch], "by_key": by_key}
            try:
                done += self._each(self._service.post(path, body, retry=False), field, read)
            except MoetuneError as error:
                if not done:
                    raise
                raise MoetuneError(f"{error}; {len(done):,} rows were done before") from None
        return done

    def _check_not_pinned(self) -> None:
        if self._pinned is not None:
            raise InputError("a pinned snapshot has only its table: leave out ?snapshot=")

    def _each(self, answer: Mapping[str, Any], field: str, read: Callable[[Any], _T]) -> list[_T]:
        try:
            return [read(record) for record in answer[field]]
        except (KeyError, TypeError, ValueError):
            raise MoetuneError(f"{self.name} did not answer as a moetune service does") from None
