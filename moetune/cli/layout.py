"""Fits prose and tables into the terminal's width. What goes to a pipe or a file is left whole."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

_GAP = "  "
_Rows = Sequence[Sequence[str]]


def terminal_width() -> int | None:
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    return max(shutil.get_terminal_size().columns, 20) if has_width else None


def wrapped(text: str, width: int | None, indent: int = 0) -> list[str]:
    margin = " " * indent
    if width is None:
        return [margin + text]
    wrapper = textwrap.TextWrapper(
        width, margin, margin, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(text)


def table_lines(
    columns: Sequence[str], rows: _Rows, numeric: Sequence[bool], width: int | None
) -> Iterator[str]:
    """Nothing is cut. If the table is too wide, the columns that are the same in every row go
    above it, and then the last ones go below each row.
    """
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    shown = list(range(len(columns)))

    def too_wide() -> bool:
        needed = sum(widths[i] for i in shown) + len(_GAP) * (len(shown) - 1)
        return width is not None and needed > width and len(shown) > 1

    def aligned(row: Sequence[str]) -> str:
        cells = (row[i].rjust(widths[i]) if numeric[i] else row[i].ljust(widths[i]) for i in shown)
        return _GAP.join(cells).rstrip()

    def labelled(row: Sequence[str], indices: Sequence[int]) -> str:
        return "; ".join(f"{columns[i]}: {row[i]}" for i in indices if row[i] != "-")

    if too_wide() and len(rows) > 1:
        same = [i for i in shown if len({row[i] for row in rows}) == 1]
        if len(same) < len(shown):
            yield from wrapped(labelled(rows[0], same), width)
            shown = [i for i in shown if i not in same]
    below: list[int] = []
    while too_wide():
        below.insert(0, shown.pop())
    yield aligned(columns)
    for row in rows:
        yield aligned(row)
        if below:
            yield from wrapped(labelled(row, below), width, indent=4)
