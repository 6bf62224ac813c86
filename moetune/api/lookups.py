"""GET /v1/config."""

from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from moetune.api.live import LiveTable
from moetune.api.responses import error_response, json_response
from moetune.api.telemetry import Metrics
from moetune.db.misses import MissQueue
from moetune.errors import InputError, MoetuneError
from moetune.spec import ACTIVATIONS, Toolchain
from moetune.table.answers import look_up
from moetune.table.query import Query
from moetune.weights import dtype_name

_PATH = "/v1/config"
_SIZE = {"type": "integer", "minimum": 1}
_TEXT = {"type": "string"}
_PARAMETERS: dict[str, tuple[str, dict[str, Any]]] = {
    "device": ("GPU model, in any spelling", _TEXT | {"examples": ["NVIDIA H100 80GB HBM3"]}),
    "E": ("Experts on this rank", _SIZE | {"examples": [128]}),
    "T": ("Tokens, before top-k expansion", _SIZE | {"examples": [512]}),
    "H": ("The experts' input width", _SIZE | {"examples": [2048]}),
    "F": ("The experts' width on this rank", _SIZE | {"examples": [1024]}),
    "top_k": ("Experts per token", _SIZE),
    "dtype": ("A weight format, such as bf16, or an imported table's dtype", _TEXT),
    "activation": ("The experts' activation", _TEXT | {"enum": list(ACTIVATIONS)}),
    "target": ("Whose kernel the config is for: any installed target", _TEXT),
    "op": ("experts; grouped_mm, with G as E, K as H and N as F; or an imported table's", _TEXT),
    "routing": ("The routing profile", _TEXT),
    "variant": ("GNK or GKN; unordered, ep8 and the like; or an imported table's folder", _TEXT),
    "triton": ("The caller's Triton version, which chooses the row and judges `stale`", _TEXT),
    "kernel_revision": ("The caller's kernel revision, for `stale`", _TEXT),
    "driver": ("The caller's driver version, for `stale`", _TEXT),
}
_REQUIRED = ("device", "E", "T", "H", "F")
_SIZES = {name for name, (_, schema) in _PARAMETERS.items() if schema["type"] == "integer"}


class Lookups:
    """ASGI middleware that answers the route itself. The application gets it for its schema.

    FastAPI's middleware, routing and parameter parsing cost several times what a lookup does.
    """

    def __init__(
        self, app: FastAPI, live: LiveTable, metrics: Metrics, queue: MissQueue | None = None
    ) -> None:
        self._queue = queue  # where stale answers ask for a revalidation
        self._app, self._live, self._counters = app, live, metrics.lookups
        parameters = [
            {"name": name, "in": "query", "required": name in _REQUIRED}
            | {"description": description, "schema": schema}
            for name, (description, schema) in _PARAMETERS.items()
        ]

        @app.get(_PATH, tags=["lookups"], openapi_extra={"parameters": parameters})
        async def look_up_config(request: Request) -> Response:
            """The document of `moetune lookup --json`: `match`, `config`, `stale`, `reason`..."""
            return json_response(self._document(request.scope))

        self._route = app.routes[-1]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != _PATH or scope.get("method") != "GET":
            return await self._app(scope, receive, send)
        scope["route"] = self._route
        try:
            body = to_json(self._document(scope))
        except MoetuneError as error:
            return await error_response(error)(scope, receive, send)
        # What a `Response` would send, without the cost of building one.
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _document(self, scope: Scope) -> dict[str, Any]:
        query, toolchain = _question(scope["query_string"])
        answer = look_up(self._live.current.table, query, toolchain)
        self._counters[answer.match].inc()
        if answer.stale and self._queue and not answer.shipped:
            self._queue.note_stale(answer, toolchain)
        return answer.to_dict()


def _question(query_string: bytes) -> tuple[Query, Toolchain | None]:
    given = _read(query_string.decode(errors="replace"))
    get = given.get
    try:
        query = Query(
            given["device"], given["E"], given["T"], given["H"], given["F"], get("top_k"),
            get("dtype"), get("activation"), get("target"), get("op"), get("routing"),
            get("variant"),
        )  # fmt: skip
    except KeyError:
        missing = ", ".join(name for name in _REQUIRED if name not in given)
        raise InputError(f"the query lacks {missing}") from None
    versions = get("triton"), None, get("driver"), get("kernel_revision")
    return query, Toolchain(*versions) if any(versions) else None


def _read(query_string: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, value in filter(None, map(_read_pair, query_string.split("&"))):
        if name in given:
            raise InputError(f"{name} is given twice")
        if name in _SIZES and isinstance(value, str):
            raise InputError(f"{name} must be a whole number from 1, not {value!r:.80}")
        given[name] = dtype_name(value) if name == "dtype" else value
    return given


@lru_cache(maxsize=1024)  # few questions repeat, but their parts do
def _read_pair(pair: str) -> tuple[str, Any] | None:
    """None if it has no value. A size that is not a whole number is left as text."""
    name, _, value = pair.partition("=")
    if not value:
        return None
    name, value = unquote_plus(name), unquote_plus(value)
    # A misspelt qualifier, if ignored, would fetch another layer's config.
    if name not in _PARAMETERS:
        raise InputError(f"{name!r:.80} is not one of the parameters: {', '.join(_PARAMETERS)}")
    is_size = name in _SIZES and value.isascii() and value.isdigit() and len(value) < 20
    return name, int(value) if is_size else value
