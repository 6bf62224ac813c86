"""What stands before every write: the token, then the size of the body."""

import hashlib
import hmac
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from moetune.api.responses import BadTokenError, ReadOnlyError, TooLargeError
from moetune.errors import InputError
from moetune.files.text import MIB, parse_json

MAX_BODY_BYTES = 16 * MIB

_bearer = HTTPBearer(auto_error=False, description="The service's MOETUNE_TOKEN.")


def _digest(secret: bytes) -> bytes:
    # Digests have one length, so the time that a comparison takes does not reveal the token's.
    return hashlib.sha256(secret).digest()


async def _authorized_json(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Any:
    token: str | None = request.app.state.token
    if not token:
        raise ReadOnlyError("this service takes no writes: it was started without MOETUNE_TOKEN")
    offered = given.credentials.encode("latin-1") if given else b""
    if not hmac.compare_digest(_digest(offered), _digest(token.encode())):
        raise BadTokenError("writes need the header Authorization: Bearer $MOETUNE_TOKEN")

    too_large = TooLargeError(f"the body is larger than the limit of {MAX_BODY_BYTES // MIB} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise InputError("the body was cut short") from None
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("the body is not UTF-8") from None
    return await run_in_threadpool(parse_json, text, "the body")


# FastAPI reads a declared body whole before it runs any check, so routes take this instead.
Body = Annotated[Any, Depends(_authorized_json)]


def check_rows(body: object, name: str, limit: int) -> None:
    rows = body.get(name) if isinstance(body, dict) else None
    if isinstance(rows, list) and len(rows) > limit:
        raise TooLargeError(f"{len(rows):,} {name} are more than the limit of {limit:,} a request")


def describe_body(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes `Body`."""
    schema = model.model_json_schema()

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(child) for child in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(schema["$defs"][node["$ref"].rpartition("/")[2]])
        return {name: inline(child) for name, child in node.items() if name != "$defs"}

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}
