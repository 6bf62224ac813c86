"""Requests to a service, with retries. Its refusals become moetune's errors."""

import time
from collections.abc import Mapping
from typing import Any, Self

import httpx

from moetune.errors import InputError, MoetuneError
from moetune.runtime.client import authorization, split_url

_PAUSES_S = (0.25, 1.0, 3.0)
_TIMEOUT = httpx.Timeout(90, connect=5)  # a write may wait a minute for the database's lock


class RefusedError(InputError):
    """A 4xx: sending the same again would not help."""

    def __init__(self, message: str, status: int, kind: object = None) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind  # the name of the service's error


class Service:
    """Threads may share it. Constructing one checks the URL and the token, and sends nothing."""

    def __init__(self, url: str, token: str | None, needs_token: bool = True) -> None:
        self.url, _ = split_url(url)
        self._token = token
        if needs_token:
            self._write_headers()
        self._http = httpx.Client(timeout=_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON answer. Parameters that are None are left out."""
        given = {name: value for name, value in parameters.items() if value is not None}
        return self._send("GET", path, params=given)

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

    def _write_headers(self) -> dict[bytes, bytes]:
        if not self._token:
            raise InputError(f"writing to {self.url} needs its token: set MOETUNE_TOKEN")
        return authorization(self._token)

    def _post(self, path: str, body: object) -> dict[str, Any]:
        return self._send("POST", path, json=body, headers=self._write_headers())

    def _send(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        try:
            response = self._http.request(method, self.url + path, **request)
        except httpx.HTTPError as error:
            raise MoetuneError(f"cannot reach {self.url}: {error or repr(error)}") from None
        # Not followed: most redirects turn a POST into a GET, and the token is for this address.
        if redirect := response.next_request:
            there = str(redirect.url.copy_with(query=None, userinfo=b"")).removesuffix(path)
            message = f"{self.url} redirects to {there:.500}: if that is the service, use its URL"
            raise RefusedError(message, response.status_code)
        if response.status_code == httpx.codes.NO_CONTENT:
            return {}
        try:
            document = response.json()
        except (ValueError, RecursionError):
            document = None
        if response.is_success and isinstance(document, dict):
            return document
        said = document if isinstance(document, dict) else {"detail": "not moetune's JSON"}
        message = f"{self.url}{path} answered {response.status_code}: {said.get('detail')!s:.500}"
        if 300 <= response.status_code < 500 and response.status_code not in (408, 429):
            raise RefusedError(message, response.status_code, said.get("error"))
        raise MoetuneError(message)
