"""A process's view of the service: one device's table, kept fresh away from the forward pass."""

import atexit
import contextlib
import hashlib
import json
import logging
import os
import random
import re
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from moetune.errors import InputError, MoetuneError, UnknownDeviceError
from moetune.files.text import MIB, write_atomic
from moetune.formats.json_table import from_document, to_lines
from moetune.spec import Device, Key, device_id, settings
from moetune.table import Table
from moetune.table.vocabulary import is_known

MAX_TABLE_BYTES = 128 * MIB
MAX_PENDING_MISSES = 1000
MAX_BACKOFF_S = 120.0
EXCHANGE_TIMEOUT_S = 30.0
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


class Client:
    """Holds the service's table for one device. Only the constructor ever waits for the network.

    `url` may end in `?snapshot=N`, which pins that snapshot. `on_change` is called on the client's
    thread after `table` has been replaced. Until the service answers, `table` is the copy on disk,
    or else empty. Lookups in it pass over configs that `device` cannot run.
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
        self.table = Table((), [device])
        self.snapshot: int | None = None  # the service's number for `table`
        self.error: str | None = None  # why the last exchange failed, if it did
        self._on_change = on_change
        self._token = token or settings.token()
        self._refresh_s = refresh_s
        self._etag = ""
        self._settled = False  # the pinned snapshot is in hand, so there is nothing more to fetch
        # The first release's copy has another name, since it could not read all of this one.
        name = hashlib.sha256(f"{self.url} {device_id(device.name)} {self.pinned} all".encode())
        self._path = (cache_dir or settings.cache_dir()) / f"snapshot-{name.hexdigest()[:16]}.json"
        with contextlib.suppress(OSError, ValueError, RecursionError):  # damaged is as good as none
            copy = _parse(self._path.read_bytes())
            self._adopt(from_document(copy), str(copy.get("etag")), copy.get("snapshot"))
        self._start()
        _open_clients.add(self)
        if not self._attempted.wait(start_timeout_s):
            self._fail(f"no answer within {start_timeout_s:g} s")

    def report_miss(self, key: Key) -> None:
        """Count a lookup that had no exact answer. Never blocks."""
        misses = self._misses
        if key in misses or (len(misses) < MAX_PENDING_MISSES and is_known(key)):
            misses[key] = misses.get(key, 0) + 1

    def close(self) -> None:
        """Stop refreshing, and report the last misses without waiting. `table` stays usable."""
        _open_clients.discard(self)
        self._closed.set()

    def _start(self) -> None:
        self._misses: dict[Key, int] = {}
        self._closed, self._attempted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="moetune-client", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        http, delay_s = None, self._refresh_s
        while not self._closed.is_set():
            try:
                http = http or httpx.Client(timeout=EXCHANGE_TIMEOUT_S)
                self._refresh(http)
                delay_s = self._refresh_s  # refused misses must not slow the table's updates
                self._send_misses(http)
                self.error = None
            except Exception as error:  # whatever the service does, the table in hand stays
                self._fail(str(error) or type(error).__name__)
                delay_s = min(2 * delay_s, MAX_BACKOFF_S)
            self._attempted.set()
            self._closed.wait(delay_s * _jitter.uniform(0.75, 1.0))
        if http:
            with contextlib.suppress(Exception), contextlib.closing(http):
                self._send_misses(http)

    def _fail(self, why: str) -> None:
        if self.error is None:
            _log.warning("moetune: %s: %s; going on with the configs in hand", self.url, why)
        self.error = why

    def _refresh(self, http: httpx.Client) -> None:
        if self._settled:
            return
        pin = {} if self.pinned is None else {"snapshot": str(self.pinned)}
        with http.stream(
            "GET",
            f"{self.url}/v1/table",
            params={"device": self.device.name, "rows": "all"} | pin,
            headers={"If-None-Match": self._etag} if self._etag else {},
        ) as response:
            body = _read(response)
        number = response.headers.get("Moetune-Snapshot", "")
        snapshot = int(number) if re.fullmatch("[0-9]{1,18}", number) else None
        not_found = response.status_code == httpx.codes.NOT_FOUND
        if not_found and UnknownDeviceError.__name__.encode() in body:
            return  # nothing has been tuned on this GPU yet, and our misses will say so
        _check(response, body)
        if pin and snapshot != self.pinned:
            raise MoetuneError(f"asked for snapshot {self.pinned} and got {snapshot}")
        if response.status_code != httpx.codes.NOT_MODIFIED:
            try:
                table = from_document(_parse(body))
            except (ValueError, RecursionError) as error:
                raise MoetuneError(f"the answer is not a usable table ({error})") from None
            self._adopt(table, response.headers.get("ETag", ""), snapshot)
            if self._on_change:
                self._on_change()
            self._keep_copy()
        self.snapshot, self._settled = snapshot, bool(pin)

    def _adopt(self, table: Table, etag: str, snapshot: int | None) -> None:
        # Lookups check each config against the table's device, so that must be the real one.
        self.table = table.for_device(self.device.name).updated((), [self.device])
        self._etag = etag if etag.isascii() and etag.isprintable() else ""
        self.snapshot = snapshot

    def _keep_copy(self) -> None:
        try:
            write_atomic(self._path, to_lines(self.table, etag=self._etag, snapshot=self.snapshot))
        except MoetuneError as error:
            _log.warning("moetune: the service's table is not kept on disk: %s", error)

    def _send_misses(self, http: httpx.Client) -> None:
        # One request for each kind of problem: an older service refuses a whole report for one
        # value that it does not know.
        by_kind = defaultdict[tuple[str, ...], dict[Key, int]](dict)
        for key, count in self._misses.copy().items():
            by_kind[key.target, key.op, key.variant, key.dtype, key.activation][key] = count
        refusals = []
        for pending in by_kind.values():
            try:
                self._send(http, pending)
            except MoetuneError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _send(self, http: httpx.Client, pending: dict[Key, int]) -> None:
        if not self._token:
            return
        report = {"misses": [key._asdict() | {"count": count} for key, count in pending.items()]}
        headers = authorization(self._token)
        with http.stream("POST", f"{self.url}/v1/misses", json=report, headers=headers) as response:
            body = _read(response)
        # A report that is malformed would be refused again.
        if response.is_success or response.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
            for key, count in pending.items():
                if later := self._misses.pop(key) - count:
                    self._misses[key] = later
        _check(response, body)


def _read(response: httpx.Response) -> bytes:
    """The body, unless it is endless or comes drop by drop."""
    deadline, body = time.monotonic() + EXCHANGE_TIMEOUT_S, bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_TABLE_BYTES:
            raise MoetuneError(f"the answer is larger than {MAX_TABLE_BYTES // MIB} MiB")
        if time.monotonic() > deadline:
            raise MoetuneError(f"the answer took more than {EXCHANGE_TIMEOUT_S:g} s")
    return bytes(body)


def _check(response: httpx.Response, body: bytes) -> None:
    if not response.is_success and response.status_code != httpx.codes.NOT_MODIFIED:
        text = body[:300].decode(errors="replace")
        raise MoetuneError(f"{response.url.path} answered {response.status_code}: {text!r}")


def _parse(body: bytes) -> Any:
    # The hook runs Python code, where the parser lets go of the interpreter lock. Without it a
    # large table would hold up the forward pass for as long as parsing takes.
    return json.loads(body.decode(), object_hook=lambda record: record)


def _restart_after_fork() -> None:
    for client in list(_open_clients):
        client._start()


@atexit.register
def _report_at_exit() -> None:
    """A job shorter than one refresh would otherwise never tell what it missed."""
    for client in list(_open_clients):
        client.close()
        if client._misses and client._token and client.error is None:
            client._thread.join(_EXIT_TIMEOUT_S)


_open_clients: weakref.WeakSet[Client] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
