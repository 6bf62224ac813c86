"""Writes to a service, with retries. Its refusals become moetune's errors."""

import time
from typing import Any, Self

import httpx

from moetune.errors import InputError, MoetuneError
from moetune.runtime.client import authorization, split_url

_PAUSES_S = (0.25, 1.0, 3.0)
_TIMEOUT = httpx.Timeout(90, connect=5)  # a write may wait a minute for the database's lock


class RefusedError(InputError):
    """A 4xx: sending the same again would not help."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Service:
    """Threads may share it. Constructing one checks the URL and the token, and sends nothing."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url, _ = split_url(url)
        if not token:
            raise InputError(f"writing to {self.url} needs its token: set MOETUNE_TOKEN")
        self._http = httpx.Client(headers=authorization(token), timeout=_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def post(self, path: str, body: object, retry: bool = True) -> dict[str, Any]:
        """The JSON answer. With `retry`, passing faults are tried again for a few seconds."""
        for pause_s in _PAUSES_S if retry else ():
            try:
                return self._post(path, body)
            except RefusedError:
                raise
            except MoetuneError:
                time.sleep(pause_s)
        return self._post(path, body)

    def _post(self, path: str, body: object) -> dict[str, Any]:
        try:
            response = self._http.post(self.url + path, json=body)
        except httpx.HTTPError as error:
            raise MoetuneError(f"cannot reach {self.url}: {error or repr(error)}") from None
        if response.status_code == httpx.codes.NO_CONTENT:
            return {}
        try:
            document = response.json()
        except (ValueError, RecursionError):
            document = None
        if response.is_success and isinstance(document, dict):
            return document
        detail = document.get("detail") if isinstance(document, dict) else "not moetune's JSON"
        message = f"{self.url}{path} answered {response.status_code}: {detail!s:.500}"
        if 300 <= response.status_code < 500 and response.status_code not in (408, 429):
            raise RefusedError(message, response.status_code)
        raise MoetuneError(message)
