"""What commands print: results on stdout, everything else on stderr. Users' text stays text."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def plain(text: object) -> str:
    """Text with its control characters spelled out, so that none reaches the terminal."""
    shown = str(text)
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in shown)


def print_json(document: object) -> None:
    """The one document of a command run with --json."""
    print(json.dumps(document, allow_nan=False))


def say(text: object = "") -> None:
    """A line of a command's result, never wrapped."""
    print(plain(text))


def note(text: object) -> None:
    """A line of progress or advice, on stderr."""
    print(plain(text), file=sys.stderr)


def warn(text: object) -> None:
    note(f"warning: {text}")


@cache
def progress_console() -> "Console":
    """The console for rich progress bars: stderr, with markup off."""
    from rich.console import Console

    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None
) -> None:
    """Aligned columns. None shows as "-", a float with one decimal, a config as name=value."""
    # Not rich's Table, which cuts cells to the terminal's width and needs a millisecond a row.
    values = list(rows)
    cells = [list(columns), *([_cell(value) for value in row] for row in values)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(type(row[i]) in (int, float) for row in values) for i in range(len(columns))]
    if title:
        say(title)
    for row in cells:
        aligned = (
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        )
        print("  ".join(aligned).rstrip())


def config_text(config: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.1f}"
    return plain(config_text(value) if isinstance(value, Mapping) else value).replace("\n", " ")
