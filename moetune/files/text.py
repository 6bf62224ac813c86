"""Text and JSON files as people really save them, within stated limits; atomic writes."""

import errno
import gzip
import io
import json
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from moetune.errors import InputError, MoetuneError

MIB = 1024 * 1024
DEFAULT_LIMIT_BYTES = 16 * MIB
MAX_JSON_DEPTH = 32
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# What editors, PowerShell and Excel write. Other code pages could not be told from these.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES = 128


def read_text(path: str | Path, limit: int = DEFAULT_LIMIT_BYTES) -> str:
    """A file's text with "\\n" line ends, unzipped if it is gzip. `limit` is in bytes."""
    try:
        with Path(path).open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit
            data = b"" if too_large else file.read(limit + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if too_large or len(data) > limit:
        size = f"{limit / MIB:g} MiB" if limit >= MIB else f"{limit:,} bytes"
        raise InputError(f"{path} is larger than the limit of {size}")
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252, with "\\n" line ends."""
    # The library judges by how much like prose a reading looks. Rows of numbers never do, so it is
    # shown only the file's start, where the titles are, and may reject nothing for its looks.
    found = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=_SAMPLE_BYTES,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if found is None or "\0" in (text := str(found)):
        raise InputError(f"{name} is not a text file; if it should be one, save it as UTF-8")
    # Ctrl-Z is the end-of-file mark of old Windows tools.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | Path, limit: int = DEFAULT_LIMIT_BYTES) -> Any:
    return parse_json(read_text(path, limit), str(path))


def parse_json(data: str | bytes, name: str) -> Any:
    """Parse JSON of at most MAX_JSON_DEPTH levels. `name` says in errors where it came from."""
    too_deep = InputError(f"{name} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    if not data or data.isspace():
        raise InputError(f"{name} is empty")
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    level: list[Any] = [[document]]  # the lists and objects at one depth
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    if level:
        raise too_deep
    return document


def write_atomic(path: str | Path, text: str | Iterable[str]) -> None:
    """Write UTF-8 so that a reader, or a crash, finds the old file or the new one, never a part.

    A name that ends in .gz is gzipped.
    """
    pieces = [text] if isinstance(text, str) else text
    zipped = str(path).lower().endswith(".gz")
    try:
        given = Path(path)
        if given.exists() and not given.is_file():
            # A pipe or a device cannot be replaced, and a folder fails here by name.
            with given.open("wb") as file:
                _write(file, pieces, zipped)
        else:
            _replace(given.resolve(), pieces, zipped)
    except BrokenPipeError:
        raise
    except OSError as error:
        kind = MoetuneError if error.errno in DISK_FULL else InputError
        raise kind(f"cannot write {path}: {error.strerror}") from None


def _write(file: BinaryIO, pieces: Iterable[str], zipped: bool) -> None:
    data = (piece.encode() for piece in pieces)
    if not zipped:
        file.writelines(data)
        return
    # With no name and no time in its header, the same text gives the same bytes.
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
        packed.writelines(data)


def _replace(path: Path, pieces: Iterable[str], zipped: bool) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    file = draft.open("xb")
    try:
        with file:
            _write(file, pieces, zipped)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
