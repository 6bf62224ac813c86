"""Entries, runs, trials and devices as plain JSON values, and back again with every field checked.

Fields that a reader does not know are ignored, so that a format can gain some without a new
version.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any, TypeVar

from moetune.errors import InputError
from moetune.formats.record_fields import (
    MAX_NOTE_LENGTH,
    read_member,
    read_name,
    read_note,
    read_number,
    read_object,
    read_size,
    read_word,
)
from moetune.ops import shape_of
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
    check_name,
    check_top_k,
)
from moetune.spec.bulk import once_per_config
from moetune.targets import get_target

Record = dict[str, Any]
MAX_CONFIG_FIELDS = 128
TIME_FIELDS = ("latency_us", "incumbent_us", "default_us", "floor_us", "noise_us")
TOOLCHAIN_FIELDS = tuple(field.name for field in fields(Toolchain))
_MAX_INT = 2**31 - 1

_T = TypeVar("_T")
_fields = once_per_config(lambda config: dict(config.items()))
_shared_toolchain = lru_cache(maxsize=1024)(Toolchain)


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
    record = read_object(value, "an entry")
    get = record.get
    key, origin = _key(record), read_member(Origin, "origin", read_word(record, "origin"))
    if (key.hidden is None or key.top_k is None) and origin is not Origin.IMPORTED:
        raise InputError("hidden and top_k may be missing only where origin is imported")
    check_top_k(key.top_k, key.experts)
    return Entry(
        key,
        config_from_record(get("config")),
        origin,
        read_number(record, "latency_us", positive=True),
        None if get("incumbent") is None else config_from_record(get("incumbent")),
        read_number(record, "incumbent_us"),
        read_number(record, "default_us"),
        read_number(record, "floor_us"),
        read_number(record, "noise_us"),
        toolchain_from_record(get("toolchain")),
        read_number(record, "created_at") or 0.0,
        None if get("run_id") is None else read_name(record, "run_id"),
        None if get("source") is None else read_note(record, "source"),
    )


def run_to_record(run: Run) -> Record:
    return asdict(run) | {"origin": run.origin.value, "settings": dict(run.settings)}


def run_from_record(value: object) -> Run:
    record = read_object(value, "a run")
    shape = read_object(record.get("shape"), "shape")
    sizes: list[Any] = [shape.get(name) for name in ("experts", "top_k", "hidden", "ffn")]
    check_choice("target", record.get("target"), TARGETS)
    experts, top_k, hidden, ffn = sizes
    dtype, activation = (shape.get(f.name, f.default) for f in fields(Shape)[4:])
    op, variant = read_word(shape, "op", "experts"), read_word(shape, "variant", "")
    key = Key("", experts, 1, hidden, ffn, top_k, dtype, activation, op=op, variant=variant)
    get_target(record["target"]).check_op(op, variant)
    return Run(
        read_name(record, "id"),
        device_from_record(record.get("device")),
        shape_of(key),
        record["target"],
        read_word(record, "routing", "uniform"),
        read_member(Origin, "origin", record.get("origin")),
        toolchain_from_record(record.get("toolchain")),
        read_number(record, "started_at") or 0.0,
        {} if record.get("settings") is None else read_note(record, "settings"),
        read_number(record, "finished_at"),
    )


def trial_to_record(trial: Trial) -> Record:
    record = {field.name: getattr(trial, field.name) for field in fields(Trial)}
    return record | {"config": _fields(trial.config).copy(), "status": trial.status.value}


def trial_from_record(value: object) -> Trial:
    record = read_object(value, "a trial")
    number, final = record.get("number"), record.get("final", False)
    detail = record.get("detail", "")
    if type(number) is not int or not 0 <= number <= _MAX_INT:
        raise InputError(f"number must be a whole number from 0, not {number!r:.80}")
    if not isinstance(final, bool) or not isinstance(detail, str):
        raise InputError("final must be true or false, and detail must be text")
    return Trial(
        read_name(record, "run_id"),
        number,
        read_size(record, "tokens", MAX_TOKENS),
        config_from_record(record.get("config")),
        read_member(Status, "status", record.get("status")),
        read_number(record, "latency_us"),
        read_number(record, "noise_us"),
        final,
        detail[:MAX_NOTE_LENGTH],
    )


def device_to_record(device: Device) -> Record:
    return asdict(device)


def device_from_record(value: object) -> Device:
    record = read_object(value, "a device")
    arch = read_name(record, "arch")
    if not re.fullmatch(r"sm_[0-9]{2,4}|(?!sm_)\w+", arch):
        raise InputError(f"arch must be like sm_90 or gfx942, not {arch!r}")
    return Device(
        read_name(record, "name"),
        arch,
        read_size(record, "sm_count", _MAX_INT),
        read_size(record, "smem_bytes", _MAX_INT),
        read_size(record, "l2_bytes", 2**40),
        read_number(record, "tflops", positive=True),
        read_number(record, "bandwidth_gbs", positive=True),
    )


def config_from_record(value: object) -> Config:
    record = read_object(value, "config")
    try:
        # The values go one by one so that the cache tells true from 1.
        return _shared_config(tuple(record), *record.values())
    except TypeError:
        raise InputError("config fields must be whole numbers or text") from None


def toolchain_from_record(value: object) -> Toolchain:
    record = {} if value is None else read_object(value, "toolchain")
    return _shared_toolchain(*(read_name(record, name, "") or None for name in TOOLCHAIN_FIELDS))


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
    activation, target = (
        read_word(record, "activation", "silu"),
        read_word(record, "target", "native"),
    )
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("target", target, TARGETS)
    hidden = None if get("hidden") is None else read_size(record, "hidden", MAX_WIDTH)
    return Key(
        # Some of the engines' files name no device.
        read_name(record, "device", "" if hidden is None else None),
        read_size(record, "experts", MAX_EXPERTS),
        read_size(record, "tokens", MAX_TOKENS),
        hidden,
        read_size(record, "ffn", MAX_WIDTH),
        None if get("top_k") is None else read_size(record, "top_k", MAX_EXPERTS),
        read_word(record, "dtype", "bf16"),
        activation,
        target,
        read_word(record, "op", "experts"),
        read_word(record, "routing", "uniform"),
        read_word(record, "variant", ""),
    )
