"""What commands print: results on stdout, everything else on stderr. Users' text stays text."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from moetune.cli.config_text import brief_text, whole_text
from moetune.cli.layout import table_lines, terminal_width, wrapped

if TYPE_CHECKING:
    from rich.console import Console


@dataclass
class _Command:
    """The state of the command that is running."""

    printed_json: bool = False
    whole_configs: bool = False


running = _Command()


def plain(text: object) -> str:
    """Text with its control characters spelled out, so that none reaches the terminal."""
    shown = str(text)
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in shown)


def print_json(document: object) -> None:
    """The one document of a command run with --json."""
    print(json.dumps(document, allow_nan=False))
    running.printed_json = True


def say(text: object = "") -> None:
    """A line of a command's result, never wrapped."""
    print(plain(text))


def say_wrapped(text: object, indent: int = 0) -> None:
    """Prose, broken between words to fit a terminal."""
    print("\n".join(wrapped(plain(text), terminal_width(), indent)))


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
    """Aligned columns that fit a terminal. None shows as "-", and a float with one decimal."""
    # Not rich's Table, which cuts cells to the terminal's width and needs a millisecond a row.
    values = list(rows)
    cells = [[_cell(value) for value in row] for row in values]
    numeric = [any(type(row[i]) in (int, float) for row in values) for i in range(len(columns))]
    if title:
        say_wrapped(title)
    for line in table_lines(columns, cells, numeric, terminal_width()):
        print(line)


def config_text(config: Mapping[str, object]) -> str:
    return whole_text(config) if running.whole_configs else brief_text(config)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.1f}"
    return plain(config_text(value) if isinstance(value, Mapping) else value).replace("\n", " ")
