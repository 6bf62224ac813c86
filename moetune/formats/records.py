"""Entries, runs, trials and devices as plain JSON values, and back again with every field checked.

A word that this release does not know, such as a later one's target, is read like any other.
"""

import re
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, StrictBool, StrictInt, StrictStr, field_validator, model_validator

from moetune.errors import InputError
from moetune.formats.record_fields import (
    MAX_INT,
    MAX_NOTE_LENGTH,
    ConfigFields,
    Experts,
    Name,
    Note,
    Number,
    OptionalName,
    OptionalWord,
    Positive,
    Record,
    Tokens,
    Width,
    Word,
    validate,
)
from moetune.ops import find_shape, shape_of
from moetune.spec import Device, Entry, Key, Origin, Run, Shape, Status, Toolchain, Trial
from moetune.spec.bulk import once_per_config
from moetune.spec.checks import check_top_k
from moetune.spec.evidence import UnknownShape
from moetune.table.vocabulary import is_known
from moetune.targets import get_target

TIME_FIELDS = ("latency_us", "incumbent_us", "default_us", "floor_us", "noise_us")
TOOLCHAIN_FIELDS = tuple(field.name for field in fields(Toolchain))

_T = TypeVar("_T")
_DEFAULT = Key._field_defaults
_NO_TOOLCHAIN = Toolchain()
_fields = once_per_config(lambda config: dict(config.items()))
_shared_toolchain = lru_cache(maxsize=1024)(Toolchain)


class ToolchainRecord(Record):
    triton: OptionalName = None
    torch: OptionalName = None
    driver: OptionalName = None
    kernel_revision: OptionalName = None

    def read(self) -> Toolchain:
        return _shared_toolchain(self.triton, self.torch, self.driver, self.kernel_revision)


class DeviceRecord(Record):
    name: Name
    arch: Name
    sm_count: Annotated[StrictInt, Field(ge=1, le=MAX_INT)]
    smem_bytes: Annotated[StrictInt, Field(ge=1, le=MAX_INT)]
    l2_bytes: Annotated[StrictInt, Field(ge=1, le=2**40)]
    tflops: Positive | None = None
    bandwidth_gbs: Positive | None = None

    @field_validator("arch")
    @classmethod
    def _check_arch(cls, arch: str) -> str:
        if not re.fullmatch(r"sm_[0-9]{2,4}|(?!sm_)\w+", arch):
            raise InputError(f"it must be like sm_90 or gfx942, not {arch!r}")
        return arch

    def read(self) -> Device:
        return Device(**dict(self))


class EntryRecord(Record):
    device: OptionalName = None  # some of the engines' files name none
    experts: Experts
    tokens: Tokens
    hidden: Width | None = None
    ffn: Width
    top_k: Experts | None = None
    dtype: OptionalWord = None
    activation: OptionalWord = None
    target: OptionalWord = None
    op: OptionalWord = None
    routing: OptionalWord = None
    variant: OptionalWord = None
    config: ConfigFields
    origin: Word
    latency_us: Positive | None = None
    incumbent: ConfigFields | None = None
    incumbent_us: Number | None = None
    default_us: Number | None = None
    floor_us: Number | None = None
    noise_us: Number | None = None
    toolchain: ToolchainRecord | None = None
    created_at: Number | None = None
    run_id: Name | None = None
    source: Note | None = None

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.hidden and not self.device:
            raise InputError("device is missing")
        if not (self.hidden and self.top_k) and self.origin in (Origin.MEASURED, Origin.REPLAYED):
            raise InputError("hidden and top_k may be missing only where origin is imported")
        check_top_k(self.top_k, self.experts)
        return self

    def read(self) -> Entry:
        key = Key(
            self.device or "",
            self.experts,
            self.tokens,
            self.hidden,
            self.ffn,
            self.top_k,
            self.dtype or _DEFAULT["dtype"],
            self.activation or _DEFAULT["activation"],
            self.target or _DEFAULT["target"],
            self.op or _DEFAULT["op"],
            self.routing or _DEFAULT["routing"],
            self.variant or _DEFAULT["variant"],
        )
        return Entry(
            key,
            self.config,
            Origin.named(self.origin),
            self.latency_us,
            self.incumbent,
            self.incumbent_us,
            self.default_us,
            self.floor_us,
            self.noise_us,
            self.toolchain.read() if self.toolchain else _NO_TOOLCHAIN,
            self.created_at or 0.0,
            self.run_id,
            self.source,
        )


class ShapeRecord(Record):
    experts: Experts
    top_k: Experts
    hidden: Width
    ffn: Width
    dtype: Word = _DEFAULT["dtype"]
    activation: Word = _DEFAULT["activation"]
    op: OptionalWord = None
    variant: OptionalWord = None

    def read(self, target: str) -> Shape:
        given = self.model_dump(exclude_none=True)
        key = Key(device="", tokens=1, target=target, **given)
        if not is_known(key):
            return find_shape(key) or UnknownShape.of(key)
        get_target(target).check_op(key.op, key.variant)
        return shape_of(key)


class RunRecord(Record):
    id: Name
    device: DeviceRecord
    shape: ShapeRecord
    target: Word
    routing: OptionalWord = None
    origin: Word
    toolchain: ToolchainRecord | None = None
    started_at: Number | None = None
    settings: Note | None = None
    finished_at: Number | None = None

    def read(self) -> Run:
        return Run(
            self.id,
            self.device.read(),
            self.shape.read(self.target),
            self.target,
            self.routing or _DEFAULT["routing"],
            Origin.named(self.origin),
            self.toolchain.read() if self.toolchain else _NO_TOOLCHAIN,
            self.started_at or 0.0,
            self.settings or {},
            self.finished_at,
        )


class TrialRecord(Record):
    run_id: Name
    number: Annotated[StrictInt, Field(ge=0, le=MAX_INT)]
    tokens: Tokens
    config: ConfigFields
    status: Word
    latency_us: Number | None = None
    noise_us: Number | None = None
    final: StrictBool = False
    detail: StrictStr = ""

    def read(self) -> Trial:
        return Trial(
            self.run_id,
            self.number,
            self.tokens,
            self.config,
            Status.named(self.status),
            self.latency_us,
            self.noise_us,
            self.final,
            self.detail[:MAX_NOTE_LENGTH],
        )


def entry_to_record(entry: Entry) -> dict[str, Any]:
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


def run_to_record(run: Run) -> dict[str, Any]:
    return asdict(run) | {"origin": run.origin.value, "settings": dict(run.settings)}


def trial_to_record(trial: Trial) -> dict[str, Any]:
    record = {field.name: getattr(trial, field.name) for field in fields(Trial)}
    return record | {"config": _fields(trial.config).copy(), "status": trial.status.value}


def device_to_record(device: Device) -> dict[str, Any]:
    return asdict(device)


def entry_from_record(value: object) -> Entry:
    return validate(EntryRecord, value).read()


def device_from_record(value: object) -> Device:
    return validate(DeviceRecord, value).read()


def toolchain_from_record(value: object) -> Toolchain:
    return validate(ToolchainRecord, value).read()


def run_from_record(value: object) -> Run:
    return validate(RunRecord, value).read()


def read_all(values: object, name: str, read: Callable[[Any], _T]) -> list[_T]:
    """Read a list one record at a time, so that the first bad one ends it and is named."""
    if not isinstance(values, list):
        raise InputError(f"{name} must be a list")
    done: list[_T] = []
    try:
        for value in values:
            done.append(read(value))
    except InputError as error:
        raise InputError(f"{name}[{len(done)}]: {error}") from None
    return done
