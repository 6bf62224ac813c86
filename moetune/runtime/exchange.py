"""Reading a service's answers, within limits, whatever it sends."""

import codecs
import io
import json
import re
import time
from collections.abc import Iterator

import httpx

from moetune.errors import MoetuneError
from moetune.files.text import MIB
from moetune.formats import json_table, runtime_rows
from moetune.formats.runtime_rows import Rows
from moetune.runtime import forks
from moetune.runtime.table_copy import Version

MAX_TABLE_BYTES = 128 * MIB
EXCHANGE_TIMEOUT_S = 30.0


def connect() -> httpx.Client:
    with forks.client_working:  # both lines import modules
        codecs.lookup("idna")  # which the first connection would do
        return httpx.Client(timeout=EXCHANGE_TIMEOUT_S)


def read_body(response: httpx.Response) -> bytes:
    """The body, unless it is endless or comes drop by drop."""
    deadline, body = time.monotonic() + EXCHANGE_TIMEOUT_S, bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_TABLE_BYTES:
            raise MoetuneError(f"the answer is larger than {MAX_TABLE_BYTES // MIB} MiB")
        if time.monotonic() > deadline:
            raise MoetuneError(f"the answer took more than {EXCHANGE_TIMEOUT_S:g} s")
    return bytes(body)


def check_status(response: httpx.Response, body: bytes) -> None:
    if response.is_success or response.status_code == httpx.codes.NOT_MODIFIED:
        return
    why = repr(body[:300].decode(errors="replace"))
    if response.has_redirect_location:
        place = response.url.join(response.headers["Location"])
        place = place.copy_with(userinfo=b"", query=None, fragment=None)
        why = f"a redirect to {place!s:.300}, where the token is not sent; use that service's URL"
    raise MoetuneError(f"{response.url.path} answered {response.status_code}: {why}")


def version_of(response: httpx.Response) -> Version:
    headers = response.headers
    number = headers.get("Moetune-Snapshot", "")
    snapshot = int(number) if re.fullmatch("[0-9]{1,18}", number) else None
    return Version(headers.get("ETag", ""), headers.get("Moetune-Database", ""), snapshot)


def parse_rows(response: httpx.Response, body: bytes) -> Rows:
    try:
        if response.headers.get("Content-Type", "").startswith(runtime_rows.MEDIA_TYPE):
            return runtime_rows.from_lines(_giving_way(body))[1]
        # The first release's service sends a table file. The hook runs Python code, where the
        # parser lets go of the interpreter lock, or a large one would hold up the forward pass.
        document = json.loads(body.decode(), object_hook=lambda record: record)
        return Rows(json_table.from_document(document).entries)
    except (ValueError, RecursionError) as error:
        raise MoetuneError(f"the answer is not a usable table ({error})") from None


def _giving_way(body: bytes) -> Iterator[bytes]:
    """The lines, with the interpreter lock let go after each.

    A forward pass lets go of it at every op, and would otherwise wait 5 ms to get it back.
    """
    for line in io.BytesIO(body):
        yield line
        time.sleep(0)
