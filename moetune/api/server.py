"""Running the service under uvicorn."""

import gc
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from moetune.api.app import create_app
from moetune.api.telemetry import JsonFormatter
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.spec.bulk import collector_paused

_log = logging.getLogger("moetune.service")


def serve(
    database: str | None,
    host: str,
    port: int,
    token: str | None,
    log_reads: bool,
    announce: Callable[[str], None],
) -> None:
    """Serve until a signal comes. `announce` gets the URL once the table is loaded."""
    # The port is taken first, so that a failure to get it creates no database.
    with _bind(host, port) as listener, Store(database) as store:
        # The collector would walk the whole table again and again, now and between lookups.
        with collector_paused():
            app = create_app(store, token)
            gc.freeze()
        _log_as_json(log_reads)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, server_header=False, ws="none",
            timeout_graceful_shutdown=5,
        )  # fmt: skip
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        writes = "need the token" if token else "refused: MOETUNE_TOKEN is not set"
        fields = {"url": url, "database": store.name, "writes": writes}
        _log.info("serving", extra={"fields": fields})
        # uvicorn raises the signal again once it has drained, and SIGTERM would skip closing.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            announce(url)
            uvicorn.Server(config).run([listener])
        _log.info("stopped")


def _bind(host: str, port: int) -> socket.socket:
    listener = None
    try:
        # asyncio turns Nagle's delay off only on sockets that name TCP as their protocol.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP), key=lambda found: found[0]
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from None
    return listener


def _log_as_json(log_reads: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    _log.setLevel(logging.DEBUG if log_reads else logging.INFO)
