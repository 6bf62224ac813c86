"""The kinds of field that records have, as pydantic types, and their errors as moetune's."""

import json
import sys
from functools import lru_cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
    StrictStr,
    ValidationError,
    WithJsonSchema,
)

from moetune.errors import InputError
from moetune.spec import MAX_EXPERTS, MAX_TOKENS, MAX_WIDTH, NO_BREAK_SPACE, Config, check_name

MAX_NOTE_LENGTH = 16_384  # of a trial's detail, and of an entry's source or a run's settings
MAX_CONFIG_FIELDS = 128
MAX_INT = 2**31 - 1
_MAX_FLOAT = 1e11  # a day in microseconds; the year 5138 in seconds


class Record(BaseModel):
    """A JSON object. Unknown fields are ignored, so a format can gain some with no new version."""

    model_config = ConfigDict(defer_build=True)  # a process pays only for the records that it reads


_R = TypeVar("_R", bound=Record)


def validate(kind: type[_R], value: object) -> _R:
    """Check a JSON value. The error names the first field at fault, as `entries[3]: tokens`."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f": {part}" for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        message = "Input should be an object"
    if first["type"] not in ("missing", "value_error"):
        message += f", not {first['input']!r:.80}"
    raise InputError(f"{place}: {message}".removeprefix(": "))


# The caches below check a value once however many rows repeat it, and let those rows share it.


@lru_cache(maxsize=16384)
def _name(text: str | None) -> str | None:
    if text is None:
        return None
    check_name("a name", text)
    return sys.intern(text.replace(NO_BREAK_SPACE, " ").strip()) or None


@lru_cache(maxsize=1024)
def _word(text: str | None) -> str | None:
    name = _name(text)
    return name and sys.intern(name.lower())


def _not_blank(text: str | None) -> str:
    if not text:
        raise InputError("it is empty")
    return text


def _note(value: dict[str, Any]) -> dict[str, Any]:
    try:
        length = len(json.dumps(value, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        raise InputError("it must hold only JSON values") from None
    if length > MAX_NOTE_LENGTH:
        raise InputError(f"it is longer than the limit of {MAX_NOTE_LENGTH:,} characters")
    return value


def _config(value: object) -> Config:
    if not isinstance(value, dict):
        raise InputError(f"a config must be an object, not {value!r:.80}")
    try:
        # The values go one by one so that the cache tells true from 1.
        return _shared_config(tuple(value), *value.values())
    except TypeError:
        raise InputError("config fields must be whole numbers or text") from None


@lru_cache(maxsize=16384, typed=True)
def _shared_config(names: tuple[str, ...], *values: Any) -> Config:
    if not 0 < len(names) <= MAX_CONFIG_FIELDS:
        raise InputError(f"a config must have from 1 to {MAX_CONFIG_FIELDS} fields")
    config = Config(dict(zip(names, values, strict=True)))
    for name, value in config.items():
        if not (name.isascii() and name.isidentifier() and len(name) <= 64):
            raise InputError(f"{name!r:.80} is not the name of a config field")
        if isinstance(value, str):
            check_name(name, value)
        elif abs(value) > MAX_INT:
            raise InputError(f"config field {name} is out of range")
    return config


# A word is a name in lower case. Where either is optional, blank text counts as none.
OptionalName = Annotated[StrictStr | None, AfterValidator(_name)]
OptionalWord = Annotated[StrictStr | None, AfterValidator(_word)]
Name = Annotated[StrictStr, AfterValidator(_name), AfterValidator(_not_blank)]
Word = Annotated[StrictStr, AfterValidator(_word), AfterValidator(_not_blank)]

Experts = Annotated[StrictInt, Field(ge=1, le=MAX_EXPERTS)]
Tokens = Annotated[StrictInt, Field(ge=1, le=MAX_TOKENS)]
Width = Annotated[StrictInt, Field(ge=1, le=MAX_WIDTH)]
Number = Annotated[float, Field(strict=True, ge=0, le=_MAX_FLOAT, allow_inf_nan=False)]
Positive = Annotated[float, Field(strict=True, gt=0, le=_MAX_FLOAT, allow_inf_nan=False)]

Note = Annotated[dict[str, Any], AfterValidator(_note)]
ConfigFields = Annotated[Config, PlainValidator(_config), WithJsonSchema({"type": "object"})]
