"""One field of a JSON object, read and checked. An error names the field."""

import json
import sys
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, TypeVar

from moetune.errors import InputError
from moetune.spec import NO_BREAK_SPACE, check_name, check_size

MAX_NOTE_LENGTH = 16_384  # of a trial's detail, and of an entry's source or a run's settings
_MAX_FLOAT = 1e11  # a day in microseconds; the year 5138 in seconds

_Member = TypeVar("_Member", bound=StrEnum)


def read_object(value: object, name: str) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object, not {value!r:.80}")
    return value


def read_size(record: Mapping[str, Any], name: str, limit: int) -> int:
    value: Any = record.get(name)
    if type(value) is not int or not 1 <= value <= limit:
        check_size(name, value, limit)
    return int(value)


def read_name(record: Mapping[str, Any], name: str, default: str | None = None) -> str:
    value = record.get(name)
    if value is not None:
        check_name(name, value)
        value = value.replace(NO_BREAK_SPACE, " ").strip()
    if value:
        return sys.intern(value)
    if default is None:
        raise InputError(f"{name} is missing")
    return default


def read_word(record: Mapping[str, Any], name: str, default: str | None = None) -> str:
    return sys.intern(read_name(record, name, default).lower())


def read_number(record: Mapping[str, Any], name: str, positive: bool = False) -> float | None:
    value = record.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= _MAX_FLOAT or (positive and not value):
        least = "above 0" if positive else "from 0"
        raise InputError(f"{name} must be a number {least} up to 1e11, not {value!r:.80}")
    return float(value)


def read_member(kind: type[_Member], name: str, value: Any) -> _Member:
    try:
        return kind(value)
    except ValueError:
        raise InputError(f"{name} must be one of {', '.join(kind)}, not {value!r:.80}") from None


def read_note(record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = read_object(record[name], name)
    try:
        length = len(json.dumps(value, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{name} must hold only JSON values") from None
    if length > MAX_NOTE_LENGTH:
        raise InputError(f"{name} is longer than the limit of {MAX_NOTE_LENGTH:,} characters")
    return value
