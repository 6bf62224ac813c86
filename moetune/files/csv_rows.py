"""CSV as people and spreadsheets save it, and cells that a spreadsheet will not run."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from moetune.errors import InputError

MAX_LINES_ABOVE_HEADER = 100
MAX_LINE_LENGTH = 2**17
_DELIMITERS = ",;\t|"
_FORMULA_STARTS = tuple("=+-@\t\r\n'\uff1d\uff0b\uff0d\uff20")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,. '\u2019\u00a0\u202f])[0-9]{3}(\1[0-9]{3})*")
_SPACERS = str.maketrans("", "", " '\u2019\u00a0\u202f")


def column_id(title: str) -> str:
    """The spelling under which column titles match: "Top K" and "top-k" are `top_k`."""
    return re.sub(r"[\s_-]+", "_", title.strip().casefold())


@dataclass(frozen=True)
class CsvFile:
    """A header and the rows below it. Blank rows and repeats of the header are left out."""

    preamble: list[str]  # the lines above the header
    titles: dict[str, str]  # column id -> title as written, in the file's order
    rows: Iterator[tuple[int, dict[str, str]]]  # line number, and stripped cells by column id
    delimiter: str


def parse_csv(text: str, name: str, required: Collection[str]) -> CsvFile:
    """Find the header that has the `required` column ids, whatever the delimiter or title."""
    lines = io.StringIO(text)
    if max(map(len, lines), default=0) > MAX_LINE_LENGTH:
        raise InputError(f"{name} has a line over the limit of {MAX_LINE_LENGTH:,} characters")
    lines.seek(0)
    preamble: list[str] = []
    missing = set(required)
    for line in islice(lines, MAX_LINES_ABOVE_HEADER + 1):
        for delimiter in _DELIMITERS:
            try:
                titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            ids = [column_id(title) for title in titles]
            missing = min(missing, set(required).difference(ids), key=len)
            if not missing:
                named = {id_: title.strip() for id_, title in zip(ids, titles, strict=True) if id_}
                if len(named) < len(ids) - ids.count(""):
                    twice = next(id_ for id_ in named if ids.count(id_) > 1)
                    raise InputError(f"{name} has two columns named {twice}")
                rows = _rows(lines, name, delimiter, ids, len(preamble) + 1)
                return CsvFile(preamble, named, rows, delimiter)
        preamble.append(line.rstrip("\n"))
    raise InputError(f"{name} has no header with the columns {', '.join(sorted(missing))}")


def _rows(
    lines: io.StringIO, name: str, delimiter: str, ids: list[str], header_line: int
) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # Some tools drop a row's trailing empty cells, but only a broken file also stops mid-line.
    open_end = None if (text := lines.getvalue()).endswith("\n") else len(text)
    first = next(index for index, id_ in enumerate(ids) if id_)
    try:
        for row in reader:
            line = header_line + reader.line_num
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if any(cells[len(ids) :]):
                raise InputError(f"{name}, line {line}: more cells than the header has columns")
            if len(cells) < len(ids) and lines.tell() == open_end:
                raise InputError(f"{name}, line {line}: the file is cut short in this row")
            cells += [""] * (len(ids) - len(cells))
            may_be_header = cells[first][:1].casefold() == ids[first][0]
            if not (may_be_header and list(map(column_id, cells[: len(ids)])) == ids):
                yield line, dict(zip(ids, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{name}, line {header_line + reader.line_num}: {error}") from None


def whole_number(cell: str, name: str) -> int:
    """Read 2048 also as 2,048 or 2 048 or 2048.0."""
    if _GROUPED.fullmatch(cell):
        if cell.endswith(".000") and cell.count(".") == 1:
            raise InputError(f"{name} is ambiguous: write {cell} without the point")
        return int(re.sub(r"[^0-9]", "", cell)[:30])
    if found := re.fullmatch(r"([+-]?[0-9]{1,18})([.,]0*)?", cell):
        return int(found[1])
    raise InputError(f"{name} must be a whole number, not {cell!r:.80}")


def decimal(cell: str, name: str, delimiter: str = ",") -> float:
    """Read 1234.5 also as 1,234.5 or 1234,5 or 1.234,5."""
    text = cell.translate(_SPACERS)
    if "," in text:
        if text.rfind(".") > text.rfind(",") or text.count(",") > 1:
            text = text.replace(",", "")
        elif delimiter == "," and _GROUPED.fullmatch(text):
            raise InputError(f"{name} is ambiguous: write {cell} without the comma")
        else:
            text = text.replace(".", "").replace(",", ".")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{name} must be a number, not {cell!r:.80}") from None


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if ";" in text:  # where that is the locale's delimiter, a cell starts after each one too
        return ";".join(map(guard, text.split(";")))
    return f"'{text}" if text.lstrip(' "').startswith(_FORMULA_STARTS) else text


def unguard(cell: str) -> str:
    """The inverse of `guard`."""
    return cell.removeprefix("'").replace(";'", ";")
