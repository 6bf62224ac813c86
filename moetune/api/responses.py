"""JSON answers, and the one place where errors become HTTP statuses."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from pydantic_core import to_json

from moetune.db.errors import UnknownSnapshotError as UnknownSnapshotError
from moetune.db.errors import UnusableDatabaseError
from moetune.db.misses import QueueFullError, UnknownLeaseError
from moetune.errors import InputError, UnknownDeviceError


class BadTokenError(InputError):
    """A write without the service's token."""


class ReadOnlyError(InputError):
    """A write to a service that has no token."""


class TooLargeError(InputError):
    """A body with too many bytes or rows."""


_STATUSES: dict[type, int] = {
    BadTokenError: 401,
    ReadOnlyError: 403,
    UnknownDeviceError: 404,
    UnknownLeaseError: 404,
    UnknownSnapshotError: 404,
    TooLargeError: 413,
    QueueFullError: 429,
    UnusableDatabaseError: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}}
_ERROR_SCHEMA = {
    "type": "object",
    "properties": {"detail": {"type": "string"}, "error": {"type": "string"}},
}
REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "description": "Refused. `detail` says why, and `error` names the kind.",
        "content": {"application/json": {"schema": _ERROR_SCHEMA}},
    }
}


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(document), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    if isinstance(error, ValidationError | RequestValidationError):
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if part != "query") or "the body"
        error = InputError(f"{place}: {first['msg'].removeprefix('Value error, ')}")
    status = _STATUSES.get(type(error), 422) if isinstance(error, InputError) else 503
    detail = str(error).encode(errors="backslashreplace").decode()  # it may quote any input
    document = {"detail": detail, "error": type(error).__name__}
    return json_response(document, status, _HEADERS.get(status))


async def handle_error(request: Request, error: Exception) -> Response:
    response = error_response(error)
    if response.status_code >= 500:
        request.scope["moetune.error"] = str(error)
    return response
