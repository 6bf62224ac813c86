"""One of an engine's tuning tables: its content, its row choice, and its form as stored entries."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moetune.errors import InputError
from moetune.files.text import read_json
from moetune.spec import (
    EXPERTS,
    MAX_EXPERTS,
    MAX_TOKENS,
    MAX_WIDTH,
    Config,
    Entry,
    Key,
    Origin,
    Toolchain,
    Value,
    check_size,
)
from moetune.spec.devices import find_device
from moetune.targets.engine.launch import SPELLINGS, WHOLE_NUMBER_FIELDS
from moetune.targets.engine.table_name import DTYPE_WORDS, TableName

MAX_TABLE_BYTES = 2**20
MAX_TABLE_ROWS = 512
DOWN_OP = "experts_down"
UNNAMED_DEVICE = "(unnamed)"

_TAG = "triton_version"
_MAX_FIELDS = 32
_MAX_FIELD_LENGTH = 64


@dataclass(frozen=True, slots=True)
class EngineTable:
    name: TableName
    rows: Mapping[int, Config]  # by token count, in the file's order, which decides ties
    folder: str = ""  # the folder of a Triton version, if the file is in one
    triton: str | None = None  # the file's version tag

    def row_for(self, tokens: int) -> Config:
        return self.rows[nearest_key(self.rows, tokens)]

    def to_text(self, with_tag: bool) -> str:
        tag = {_TAG: self.triton} if self.triton and with_tag else {}
        rows = {str(tokens): dict(row) for tokens, row in self.rows.items()}
        return json.dumps({**tag, **rows}, indent=4) + "\n"

    def to_entries(
        self, target: str, file_name: str, triton: str | None, created_at: float
    ) -> list[Entry]:
        """The rows as imported entries, with no H and no top-k."""
        name = self.name
        known = find_device(name.device)
        device = known.name if known else name.device.replace("_", " ").strip() or UNNAMED_DEVICE
        source = {"file": file_name, "tokens": list(self.rows), _TAG: self.triton}
        toolchain = Toolchain(triton=(triton or "").partition("+")[0] or None)
        key = Key(device, name.experts, 1, None, name.ffn, None, name.key_dtype, target=target)
        key = key._replace(op=DOWN_OP if name.down else EXPERTS, variant=self.folder)
        return [
            Entry(
                key._replace(tokens=tokens),
                row,
                Origin.IMPORTED,
                toolchain=toolchain,
                created_at=created_at,
                source=source,
            )
            for tokens, row in self.rows.items()
        ]

    @classmethod
    def from_entries(cls, entries: Sequence[Entry]) -> "EngineTable":
        """The file that these entries, equal in all but their token counts, came from."""
        # An earlier import of the same name may have left rows that the latest file lacks.
        latest = max(entries, key=lambda entry: entry.created_at)
        key, source = latest.key, latest.source or {}
        rows = {entry.key.tokens: entry.config for entry in entries}
        listed = source.get("tokens")
        order = [t for t in listed if type(t) is int and t in rows] if type(listed) is list else []
        name = source_name(latest)
        if name is None or key.dtype not in (name.key_dtype, *DTYPE_WORDS):
            raise InputError(
                f"the stored {key.target} rows for E={key.experts}, F={key.ffn} on {key.device!r}"
                " have neither a whole shape nor the name of the file that they came from"
            )
        tag = source.get(_TAG)
        return cls(
            name,
            {tokens: rows[tokens] for tokens in order or sorted(rows)},
            key.variant,
            tag if isinstance(tag, str) else None,
        )


def source_name(entry: Entry) -> TableName | None:
    """The name of the file from which a row was imported."""
    return TableName.parse(str((entry.source or {}).get("file")))


def nearest_key(rows: Mapping[int, object], tokens: int) -> int:
    """Both engines' choice: the nearest key at any distance, and the earlier one in a tie."""
    return min(rows, key=lambda key: abs(key - tokens))


def read_rows(path: Path) -> tuple[dict[int, Config], str | None]:
    """A table file's rows, and its version tag."""
    document = read_json(path, MAX_TABLE_BYTES)
    try:
        return _parse_rows(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def check_table_name(name: TableName) -> None:
    if name.backend:
        kernel = "FlyDSL" if name.backend == "flydsl" else name.backend
        raise InputError(f"a table for the {kernel} kernel (backend={name.backend}), not Triton's")
    if not name.device.isprintable():
        raise InputError("the device in the file name is not printable text")
    check_size("E in the file name", name.experts, MAX_EXPERTS)
    check_size("N in the file name", name.ffn, MAX_WIDTH)


def _parse_rows(document: object) -> tuple[dict[int, Config], str | None]:
    if not isinstance(document, dict):
        raise InputError("an engine's table is a JSON object with token counts as keys")
    rows: dict[int, Config] = {}
    tag = None
    for text, row in document.items():
        if text.strip().lower() == _TAG and isinstance(row, str | float):
            tag = str(row)
            if not re.fullmatch(r"[\w.+-]{1,64}", tag):
                raise InputError(f"{tag[:40]!r} is not a Triton version")
            continue
        if not re.fullmatch(r"\s*[0-9]{1,12}\s*", text):
            raise InputError(f"the key {text[:40]!r} is not a token count")
        tokens = int(text)
        check_size("a token count", tokens, MAX_TOKENS)
        if tokens in rows:
            raise InputError(f"there are two rows for {tokens} tokens")
        if len(rows) == MAX_TABLE_ROWS:
            raise InputError(f"the table is over the limit of {MAX_TABLE_ROWS} rows")
        rows[tokens] = _parse_row(tokens, row)
    if not rows:
        raise InputError("the table has no rows")
    return rows, tag


def _parse_row(tokens: int, row: object) -> Config:
    if not isinstance(row, dict) or len(row) > _MAX_FIELDS:
        raise InputError(f"row {tokens} must be an object of at most {_MAX_FIELDS} fields")
    values: dict[str, Value] = {}
    for text, value in row.items():
        field = SPELLINGS.get(text.strip().lower()) or text
        if field in values:
            raise InputError(f"row {tokens} gives {field} twice")
        if not (field.isascii() and field.isidentifier()) or len(field) > _MAX_FIELD_LENGTH:
            raise InputError(f"row {tokens}: {field[:40]!r} is not the name of a launch parameter")
        values[field] = _parse_value(tokens, field, value)
    # A row of a `_down` table may do no more than switch TMA off.
    if "BLOCK_SIZE_M" not in values and set(values) != {"USE_TMA"}:
        raise InputError(f"row {tokens} has no BLOCK_SIZE_M, so it is not for Triton's MoE kernel")
    return Config(values)


def _parse_value(tokens: int, field: str, value: object) -> Value:
    if field in WHOLE_NUMBER_FIELDS:
        number = re.fullmatch(r"\s*([0-9]{1,6})(\.0)?\s*", str(value))
        least = 1 if field.isupper() or field == "num_warps" else 0
        if number and int(number[1]) >= least:
            return int(number[1])
    elif field == "USE_TMA":
        if str(value).lower() in ("true", "false", "1", "0"):
            return value if isinstance(value, int) else str(value).lower() in ("true", "1")
    elif isinstance(value, int | str) and re.fullmatch(r"[\w.-]{1,9}", str(value)):
        return value
    raise InputError(f"row {tokens}: {field} cannot be {str(value)[:40]!r}")
