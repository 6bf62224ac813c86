import socket
import threading

import httpx
import pytest
import uvicorn

from moetune.api.app import create_app
from moetune.db.store import Store
from tests.api.services import AUTH, TOKEN, eventually


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "service.db") as store:
        yield store


@pytest.fixture
def start():
    """Serves an ASGI application on a free loopback port, and returns its URL."""
    running = []

    def start(app, **options):
        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, ws="none", **options)
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        running.append((server, thread))
        eventually(lambda: server.started)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    for server, thread in running:
        server.should_exit = True
        thread.join()


@pytest.fixture
def url(start, store):
    return start(create_app(store, TOKEN))


@pytest.fixture
def http(url):
    """A caller that holds the token."""
    with httpx.Client(base_url=url, headers=AUTH, timeout=60, verify=False) as client:
        yield client
