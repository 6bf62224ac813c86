"""Entries, runs, trials and devices as plain JSON values, and back again with every field checked.

Fields that a reader does not know are ignored, so that a format can gain some without a new
version.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypeVar

from moetune.bulk import once_per_config
from moetune.errors import InputError
from moetune.query import NO_BREAK_SPACE, check_name
from moetune.spec import (
    ACTIVATIONS,
    MAX_EXPERTS,
    MAX_TOKENS,
    MAX_WIDTH,
    TARGETS,
    Config,
    Device,
    Entry,
    Key,
    Origin,
    Run,
    Shape,
    Status,
    Toolchain,
    Trial,
    check_choice,
    check_size,
)

Record = dict[str, Any]
MAX_CONFIG_FIELDS = 128
MAX_NOTE_LENGTH = 16_384  # of a trial's detail, and of an entry's source or a run's settings
TIME_FIELDS = ("latency_us", "incumbent_us", "default_us", "floor_us", "noise_us")
TOOLCHAIN_FIELDS = tuple(field.name for field in fields(Toolchain))
_MAX_INT = 2**31 - 1
_MAX_FLOAT = 1e11  # a day in microseconds; the year 5138 in seconds

_T = TypeVar("_T")
_Member = TypeVar("_Member", bound=StrEnum)
_fields = once_per_config(lambda config: dict(config.items()))


def entry_to_record(entry: Entry) -> Record:
    return {
        **entry.key._asdict(),
        "config": _fields(entry.config).copy(),
        "origin": entry.origin.value,
        **{name: getattr(entry, name) for name in TIME_FIELDS},
        "incumbent": None if entry.incumbent is None else _fields(entry.incumbent).copy(),
        "toolchain": {name: getattr(entry.toolchain, name) for name in TOOLCHAIN_FIELDS},
        "created_at": entry.created_at,
        "run_id": entry.run_id,
        "source": None if entry.source is None else dict(entry.source),
    }


def entry_from_record(value: object) -> Entry:
    record = _object(value, "an entry")
    get = record.get
    key, origin = _key(record), _member(Origin, "origin", _word(record, "origin"))
    if key.hidden is None or key.top_k is None:
        if origin is not Origin.IMPORTED:
            raise InputError("hidden and top_k may be missing only where origin is imported")
    elif key.top_k > key.experts:
        raise InputError(f"top-k ({key.top_k}) is above the expert count ({key.experts})")
    return Entry(
        key,
        config_from_record(get("config")),
        origin,
        _number(record, "latency_us", positive=True),
        None if get("incumbent") is None else config_from_record(get("incumbent")),
        _number(record, "incumbent_us"),
        _number(record, "default_us"),
        _number(record, "floor_us"),
        _number(record, "noise_us"),
        _toolchain(get("toolchain")),
        _number(record, "created_at") or 0.0,
        None if get("run_id") is None else _name(record, "run_id"),
        None if get("source") is None else _note(record, "source"),
    )


def run_to_record(run: Run) -> Record:
    return asdict(run) | {"origin": run.origin.value, "settings": dict(run.settings)}


def run_from_record(value: object) -> Run:
    record = _object(value, "a run")
    shape = _object(record.get("shape"), "shape")
    sizes: list[Any] = [shape.get(name) for name in ("experts", "top_k", "hidden", "ffn")]
    check_choice("target", record.get("target"), TARGETS)
    return Run(
        _name(record, "id"),
        device_from_record(record.get("device")),
        Shape(*sizes, *(shape.get(f.name, f.default) for f in fields(Shape)[4:])),
        record["target"],
        _name(record, "routing", "uniform"),
        _member(Origin, "origin", record.get("origin")),
        _toolchain(record.get("toolchain")),
        _number(record, "started_at") or 0.0,
        {} if record.get("settings") is None else _note(record, "settings"),
        _number(record, "finished_at"),
    )


def trial_to_record(trial: Trial) -> Record:
    record = {field.name: getattr(trial, field.name) for field in fields(Trial)}
    return record | {"config": _fields(trial.config).copy(), "status": trial.status.value}


def trial_from_record(value: object) -> Trial:
    record = _object(value, "a trial")
    number, final = record.get("number"), record.get("final", False)
    detail = record.get("detail", "")
    if type(number) is not int or not 0 <= number <= _MAX_INT:
        raise InputError(f"number must be a whole number from 0, not {number!r:.80}")
    if not isinstance(final, bool) or not isinstance(detail, str):
        raise InputError("final must be true or false, and detail must be text")
    return Trial(
        _name(record, "run_id"),
        number,
        _size(record, "tokens", MAX_TOKENS),
        config_from_record(record.get("config")),
        _member(Status, "status", record.get("status")),
        _number(record, "latency_us"),
        _number(record, "noise_us"),
        final,
        detail[:MAX_NOTE_LENGTH],
    )


def device_to_record(device: Device) -> Record:
    return asdict(device)


def device_from_record(value: object) -> Device:
    record = _object(value, "a device")
    arch = _name(record, "arch")
    if not re.fullmatch(r"sm_[0-9]{2,4}|(?!sm_)\w+", arch):
        raise InputError(f"arch must be like sm_90 or gfx942, not {arch!r}")
    return Device(
        _name(record, "name"),
        arch,
        _size(record, "sm_count", _MAX_INT),
        _size(record, "smem_bytes", _MAX_INT),
        _size(record, "l2_bytes", 2**40),
        _number(record, "tflops", positive=True),
        _number(record, "bandwidth_gbs", positive=True),
    )


def config_from_record(value: object) -> Config:
    record = _object(value, "config")
    try:
        # The values go one by one so that the cache tells true from 1.
        return _shared_config(tuple(record), *record.values())
    except TypeError:
        raise InputError("config fields must be whole numbers or text") from None


def read_all(values: object, name: str, read: Callable[[object], _T]) -> list[_T]:
    """Read a list of records; an error says which one is at fault."""
    if not isinstance(values, list):
        raise InputError(f"{name} must be a list")
    done: list[_T] = []
    try:
        for value in values:
            done.append(read(value))
    except InputError as error:
        raise InputError(f"{name}[{len(done)}]: {error}") from None
    return done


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
        elif abs(value) > _MAX_INT:
            raise InputError(f"config field {name} is out of range")
    return config


def _key(record: Mapping[str, Any]) -> Key:
    get = record.get
    activation, target = _word(record, "activation", "silu"), _word(record, "target", "native")
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("target", target, TARGETS)
    hidden = None if get("hidden") is None else _size(record, "hidden", MAX_WIDTH)
    return Key(
        # Some of the engines' files name no device.
        _name(record, "device", "" if hidden is None else None),
        _size(record, "experts", MAX_EXPERTS),
        _size(record, "tokens", MAX_TOKENS),
        hidden,
        _size(record, "ffn", MAX_WIDTH),
        None if get("top_k") is None else _size(record, "top_k", MAX_EXPERTS),
        _word(record, "dtype", "bf16"),
        activation,
        target,
        _word(record, "op", "experts"),
        _name(record, "routing", "uniform"),
        _name(record, "variant", ""),
    )


def _object(value: object, name: str) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object, not {value!r:.80}")
    return value


def _size(record: Mapping[str, Any], name: str, limit: int) -> int:
    value: Any = record.get(name)
    if type(value) is not int or not 1 <= value <= limit:
        check_size(name, value, limit)
    return int(value)


def _name(record: Mapping[str, Any], name: str, default: str | None = None) -> str:
    value = record.get(name)
    if value is not None:
        check_name(name, value)
        value = value.replace(NO_BREAK_SPACE, " ").strip()
    if value:
        return sys.intern(value)
    if default is None:
        raise InputError(f"{name} is missing")
    return default


def _word(record: Mapping[str, Any], name: str, default: str | None = None) -> str:
    return sys.intern(_name(record, name, default).lower())


def _number(record: Mapping[str, Any], name: str, positive: bool = False) -> float | None:
    value = record.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= _MAX_FLOAT or (positive and not value):
        least = "above 0" if positive else "from 0"
        raise InputError(f"{name} must be a number {least} up to 1e11, not {value!r:.80}")
    return float(value)


def _member(kind: type[_Member], name: str, value: Any) -> _Member:
    try:
        return kind(value)
    except ValueError:
        raise InputError(f"{name} must be one of {', '.join(kind)}, not {value!r:.80}") from None


def _toolchain(value: object) -> Toolchain:
    record = {} if value is None else _object(value, "toolchain")
    return _shared_toolchain(*(_name(record, name, "") or None for name in TOOLCHAIN_FIELDS))


_shared_toolchain = lru_cache(maxsize=1024)(Toolchain)


def _note(record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = _object(record[name], name)
    try:
        length = len(json.dumps(value, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{name} must hold only JSON values") from None
    if length > MAX_NOTE_LENGTH:
        raise InputError(f"{name} is longer than the limit of {MAX_NOTE_LENGTH:,} characters")
    return value
