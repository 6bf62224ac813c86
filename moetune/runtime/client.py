"""A process's view of the service: one device's table, kept fresh away from the forward pass."""

import atexit
import contextlib
import hashlib
import json
import logging
import multiprocessing.util
import os
import random
import re
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import httpx

from moetune.errors import InputError, MoetuneError, UnknownDeviceError
from moetune.runtime import exchange, forks, miss_reports
from moetune.runtime.table_copy import TableCopy, Version
from moetune.spec import Device, Key, device_id, settings
from moetune.table import Table
from moetune.table.token_counts import rounded
from moetune.table.verdicts import brief_config
from moetune.table.vocabulary import is_known

MAX_PENDING_MISSES = 1000
MAX_BACKOFF_S = 120.0
_EXACT_MISSES = 100  # with more than these pending, token counts are rounded
_URGENT_MISSES = 32  # a forked child reports its first ones at once
_EXIT_TIMEOUT_S = 1.0

_log = logging.getLogger("moetune")
# Not the shared generator: a job's seeded draws must not depend on this thread.
_jitter = random.SystemRandom()


def split_url(url: str) -> tuple[str, int | None]:
    """A service's address, and the snapshot that `?snapshot=N` pins."""
    found = re.fullmatch(
        r"((?i:https?)://[^\s/?#@]+[^\s?#]*)(?:\?snapshot=([0-9]{1,18}))?", url.strip()
    )
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        if found and (parsed := httpx.URL(found[1])).host and not parsed.userinfo:
            return found[1].rstrip("/"), int(found[2]) if found[2] else None
    raise InputError("a service URL must be like http://host:8000 or http://host:8000?snapshot=12")


def authorization(token: str) -> dict[bytes, bytes]:
    """The header for writes."""
    if not token.isprintable():  # httpx would refuse it in a message that quotes it
        raise InputError("MOETUNE_TOKEN must be printable text on one line")
    return {b"Authorization": f"Bearer {token}".encode()}


class PinError(InputError):
    """A pinned snapshot that the service lacks, or that is no longer the table that it was."""


class Client:
    """Holds the service's table for one device. Only the constructor ever waits for the network.

    `url` may end in `?snapshot=N`, which pins that snapshot; the constructor raises PinError if the
    service cannot keep to it. `on_change` is called on the client's thread after `table` has been
    replaced. Until the service answers, `table` is the copy on disk, or else empty. Lookups in it
    pass over configs that `device` cannot run. Of their evidence its rows have only origin, time
    and toolchain.
    """

    def __init__(
        self,
        url: str,
        device: Device,
        *,
        on_change: Callable[[], None] | None = None,
        token: str | None = None,
        cache_dir: Path | None = None,
        refresh_s: float = 5.0,
        start_timeout_s: float = 2.0,
    ) -> None:
        self.url, self.pinned = split_url(url)
        self.device = device
        self.error: str | None = None  # why the last exchange failed, if it did
        self._on_change = on_change
        self._token = token or settings.token()
        self._refresh_s = refresh_s
        self._settled = False  # the pinned snapshot is in hand, so there is nothing more to fetch
        self._pin_error: PinError | None = None
        name = hashlib.sha256(f"{self.url} {device_id(device.name)} {self.pinned}".encode())
        folder = cache_dir or settings.cache_dir()
        self._copy = TableCopy(folder / f"snapshot-{name.hexdigest()[:16]}.jsonl")
        with forks.opening_source:
            table, self._version = self._copy.load()
            self.table = self._on_device(table)
            self._start(is_child=False)
            _open_clients.add(self)
            if not self._attempted.wait(start_timeout_s):
                self._fail(f"no answer within {start_timeout_s:g} s")
        if self._pin_error:
            self.close()
            raise self._pin_error

    @property
    def snapshot(self) -> int | None:
        """The service's number for `table`."""
        return self._version.snapshot

    def report_miss(self, key: Key) -> None:
        """Count a lookup whose answer was not exact, or was stale. Never blocks.

        The client works out which: it asks for tuning, for a revalidation, or for both.
        """
        misses = self._misses
        if key not in misses:
            if len(misses) >= _EXACT_MISSES:
                key = key._replace(tokens=rounded(key.tokens))
            if key not in misses and (len(misses) >= MAX_PENDING_MISSES or not is_known(key)):
                return
        misses[key] = misses.get(key, 0) + 1
        # A child may well end by os._exit or by a signal, with no chance to report.
        if self._is_child and len(self._urgent) < _URGENT_MISSES and key not in self._urgent:
            self._urgent.add(key)
            self._wake.set()

    def close(self) -> None:
        """Stop refreshing, and report the last misses without waiting. `table` stays usable."""
        _open_clients.discard(self)
        self._is_closed = True
        self._wake.set()

    def _start(self, is_child: bool) -> None:
        self._misses: dict[Key, int] = {}
        self._urgent: set[Key] = set()
        self._is_child, self._is_closed = is_child, False
        self._wake, self._attempted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="moetune-client", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        http, delay_s = None, self._refresh_s
        while not self._is_closed:
            delay_s = min(2 * delay_s, MAX_BACKOFF_S)
            try:
                http = http or exchange.connect()
                self._refresh(http)
                delay_s = self._refresh_s  # refused misses must not slow the table's updates
                self._send_misses(http)
                self.error = None
            except PinError as error:
                if self.error and not self._pin_error:  # too late for the constructor to raise it
                    _log.error("moetune: %s", error)
                self._pin_error, self.error = error, str(error)
            except Exception as error:  # whatever the service does, the table in hand stays
                self._fail(str(error) or type(error).__name__)
            self._attempted.set()
            self._wake.wait(delay_s * _jitter.uniform(0.75, 1.0))
            self._wake.clear()
        with contextlib.suppress(Exception):
            if http or self._misses:
                with contextlib.closing(http or exchange.connect()) as last:
                    self._send_misses(last)

    def _fail(self, why: str) -> None:
        if self.error is None:
            _log.warning("moetune: %s: %s; going on with the configs in hand", self.url, why)
        self.error = why

    def _refresh(self, http: httpx.Client) -> None:
        if self._settled:
            return
        pin = {} if self.pinned is None else {"snapshot": str(self.pinned)}
        etag = self._version.etag
        is_sendable = etag and etag.isascii() and etag.isprintable()
        with http.stream(
            "GET",
            f"{self.url}/v1/table",
            params={"device": self.device.name, "rows": "runtime"} | pin,
            headers={"If-None-Match": etag} if is_sendable else {},
            follow_redirects=True,  # reads carry no token
        ) as response:
            body = exchange.read_body(response)
        if response.status_code == httpx.codes.NOT_FOUND:
            if pin and b"UnknownSnapshotError" in body:
                raise PinError(f"{self.url}: {json.loads(body)['detail']!s:.300}")
            if UnknownDeviceError.__name__.encode() in body:
                return  # the first release's service, on a GPU that nothing has been tuned on
        exchange.check_status(response, body)
        version = exchange.version_of(response)
        if pin and version.snapshot != self.pinned:
            raise MoetuneError(f"asked for snapshot {self.pinned} and got {version.snapshot}")
        if response.status_code == httpx.codes.NOT_MODIFIED:
            self._version = version._replace(etag=version.etag or etag)
        else:
            self._receive(response, body, version)
        self._settled = bool(pin)

    def _receive(self, response: httpx.Response, body: bytes, version: Version) -> None:
        with forks.client_working:
            rows = exchange.parse_rows(response, body)
            if rows.since is None:
                table = self._on_device(rows.applied_to(Table()))
            elif (version.database, rows.since) == (self._version.database, self.snapshot):
                table = rows.applied_to(self.table)
            else:
                raise MoetuneError("the answer holds the changes to another table")
            self._check_pin(table)
            self.table, self._version = table, version
        if self._on_change and (rows.since is None or rows.size or rows.withdrawn is not None):
            self._on_change()
        try:
            with forks.client_working:
                self._copy.keep(table, version, rows)
        except MoetuneError as error:
            _log.warning("moetune: the service's table is not kept on disk: %s", error)

    def _on_device(self, table: Table) -> Table:
        # Lookups check each config against the table's device, so that must be the real one.
        return table.for_device(self.device.name).updated((), [self.device])

    def _check_pin(self, table: Table) -> None:
        is_held = self.pinned is not None and self.snapshot == self.pinned
        if is_held and _configs(table) != _configs(self.table):
            raise PinError(
                f"snapshot {self.pinned} of {self.url} is not the table that it was, so that is "
                f"another database; to accept it, delete {self._copy.path}"
            )

    def _send_misses(self, http: httpx.Client) -> None:
        refusals = []
        for pending in miss_reports.by_kind(self._misses.copy()) if self._token else ():
            try:
                self._send(http, pending)
            except MoetuneError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _send(self, http: httpx.Client, pending: dict[Key, int]) -> None:
        with forks.client_working:
            report = miss_reports.report(pending, self.table, self.device)
        headers = authorization(self._token or "")
        with http.stream("POST", f"{self.url}/v1/misses", json=report, headers=headers) as response:
            body = exchange.read_body(response)
        # A report that is malformed would be refused again.
        if response.is_success or response.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
            for key, count in pending.items():
                if later := self._misses.pop(key) - count:
                    self._misses[key] = later
        exchange.check_status(response, body)


def _configs(table: Table) -> set[object]:
    return {(row.key.identity, brief_config(row.key, row.config)) for row in table.entries}


def _restart_after_fork() -> None:
    for client in list(_open_clients):
        client._start(is_child=True)


@atexit.register
def _report_at_exit() -> None:
    """A job shorter than one refresh would otherwise never tell what it missed."""
    for client in list(_open_clients):
        client.close()
        if client._misses and client._token and client.error is None:
            client._thread.join(_EXIT_TIMEOUT_S)


def _report_when_process_ends(report: Callable[[], None]) -> None:
    """A forked `multiprocessing` child runs these finalizers, and no `atexit` function."""
    multiprocessing.util.Finalize(None, report, exitpriority=0)


_open_clients: weakref.WeakSet[Client] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
# A child forgets its parent's finalizers. And this process may itself be such a child.
multiprocessing.util.register_after_fork(_report_at_exit, _report_when_process_ends)
_report_when_process_ends(_report_at_exit)
