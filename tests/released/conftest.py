from tests.api.conftest import http, start, store, url

__all__ = ["http", "start", "store", "url"]
