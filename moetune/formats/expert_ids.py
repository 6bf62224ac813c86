"""Files of recorded routing: one row of expert ids for each token."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moetune.errors import InputError
from moetune.files.text import MIB, parse_json, read_text
from moetune.spec import Shape

LIMIT_BYTES = 32 * MIB

_SEPARATORS = re.compile(r"""[\s,;|"']+""")
_DELIMITER = re.compile(r"[,;|\t]")
_MAX_HEADER_LINES = 8


def read_expert_ids(path: Path, shape: Shape) -> NDArray[np.int32]:
    """Ids [tokens, top_k] from .npy, a JSON list of rows, or CSV or plain text.

    An id of -1 is a route to nowhere. A row of nothing else is padding, and is left out,
    but for an expert-parallel rank. That one's experts are the first E of all ranks'.
    """
    ids = _read_array(path) if path.suffix.lower() == ".npy" else _read_rows(path, shape.top_k)
    if not ids.size:
        raise InputError(f"{path} holds no expert ids")
    if ids.dtype.kind not in "iu" or not ids.ndim:
        raise InputError(f"{path} must hold rows of whole numbers, one row for each token")
    if ids.shape[-1] != shape.top_k and (ids.ndim > 1 or ids.size % shape.top_k):
        raise InputError(f"{path} has {ids.shape[-1]} ids in a row, but top-k is {shape.top_k}")
    for extreme in (int(ids.min()), int(ids.max())):
        if not -1 <= extreme < (experts := shape.experts * shape.ep_size):
            raise InputError(f"{path} names expert {extreme}, but there are {experts}")
    if ids.max() < 0:
        raise InputError(f"{path} holds only padding")
    rows = np.array(ids, dtype=np.int32).reshape(-1, shape.top_k)
    return rows if shape.ep_size > 1 else rows.compress(rows.max(axis=1) >= 0, axis=0)


def _read_array(path: Path) -> NDArray[Any]:
    try:
        if path.stat().st_size <= LIMIT_BYTES:
            # Mapped, so that a header which claims terabytes allocates nothing.
            return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a NumPy array of expert ids: {error}") from None
    raise InputError(f"{path} is larger than the limit of {LIMIT_BYTES // MIB} MiB")


def _read_rows(path: Path, top_k: int) -> NDArray[Any]:
    text = read_text(path, LIMIT_BYTES).strip()
    rows = parse_json(text, str(path)) if text.startswith(("[", "{")) else _split(text, path, top_k)
    try:
        return np.array(rows)
    except ValueError:
        raise InputError(f"{path} has rows of different lengths") from None


def _split(text: str, path: Path, top_k: int) -> list[list[int]]:
    rows: list[list[int]] = []
    headers = 0
    has_index = has_titles = False
    numbered: list[list[int]] = []  # a first row of 0, 1, 2 and so on
    for number, line in enumerate(text.split("\n"), 1):
        cells = [] if line.startswith("# ") else list(filter(None, _SEPARATORS.split(line)))
        # Under titled columns, a line that starts with a number is a token's.
        may_be_header = not (rows or numbered or (has_titles and line[:1].isdigit()))
        if may_be_header and _is_pandas_header(line, cells, top_k):
            has_index, numbered = True, [list(range(top_k))] * line.startswith("0")
            continue
        values = [value for value in map(_number, cells) if value is not None]
        if len(values) == len(cells) and all(value.is_integer() for value in values):
            if cells:
                rows.append(list(map(int, values)))
            continue
        # A title may hold one number, such as a layer's. A damaged row holds more, or has as many
        # columns as the other rows.
        has_columns = len(cells) == top_k and _DELIMITER.search(line)
        is_title = len(values) <= (0 if has_columns else min(1, len(cells) - 1))
        headers += 1
        has_titles = bool(has_columns)
        has_index = bool(_DELIMITER.match(line))  # pandas gives its index column no title
        if rows or headers > _MAX_HEADER_LINES or not is_title:
            raise InputError(f"{path}, line {number}: expert ids must be whole numbers")
    if not rows or len(rows[0]) not in (top_k, top_k + 1):  # then it heads no such table
        return numbered + rows
    return _without_index(rows, top_k, has_index)


def _is_pandas_header(line: str, cells: list[str], top_k: int) -> bool:
    """pandas numbers the columns of an array, after the index column's title if that has one.

    A first token with just these ids is lost, which does not change a recording's statistics.
    """
    titles, numbers = cells[:-top_k], cells[-top_k:]
    is_numbered = numbers == list(map(str, range(top_k))) and _DELIMITER.search(line) is not None
    return is_numbered and (not titles or _number(titles[0]) is None)


def _without_index(rows: list[list[int]], top_k: int, has_index: bool) -> list[list[int]]:
    """One more column than top-k is an index if the header says so, or if it counts the rows."""
    if any(len(row) != top_k + 1 for row in rows):
        return rows
    counts_rows = len(rows) > 1 and all(row[0] == number for number, row in enumerate(rows))
    return [row[1:] for row in rows] if has_index or counts_rows else rows


def _number(cell: str) -> float | None:
    try:
        return float(cell)  # numpy.savetxt writes 15 as 1.5e+01
    except ValueError:
        return None
