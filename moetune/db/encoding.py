"""Values as database rows, and back. Equal configs, toolchains and names are shared in memory."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import lru_cache
from sys import intern
from typing import Any

from moetune.db import schema
from moetune.db.errors import UNREADABLE, DamagedRowError, decoding
from moetune.formats.record_fields import MAX_NOTE_LENGTH
from moetune.formats.records import TIME_FIELDS, device_from_record, toolchain_from_record
from moetune.ops import find_shape
from moetune.spec import (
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
    check_name,
    device_id,
)
from moetune.spec.bulk import once_per_config
from moetune.spec.evidence import UnknownShape
from moetune.table.toolchains import release_of

Row = dict[str, Any]
ENTRY_COLUMNS = [
    schema.results.c[name] for name in (*Key._fields, *(f.name for f in fields(Entry)[1:]))
]
# The runs table has no columns for an op and a variant, so a run keeps them among its settings.
# Columns would need a migration, which neither a read-only database nor the earlier releases that
# share one could follow. The pairs that the first release knows keep its spelling.
_FIRST_SPELLINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("experts", ""): {},
    ("experts", "unordered"): {"unordered": True},
    ("grouped_mm", "gnk"): {"grouped_mm_layout": "gnk"},
    ("grouped_mm", "gkn"): {"grouped_mm_layout": "gkn"},
}
_OP_AND_VARIANT = "op_and_variant"  # the setting for every other pair
_SHAPE_SETTINGS = {_OP_AND_VARIANT}.union(*_FIRST_SPELLINGS.values())


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def key_id(key: Key) -> str:
    """Stored in every database: its text must never change."""
    return _hash(json.dumps(key.identity))


def entry_row(entry: Entry) -> Row:
    row = entry.key._asdict()
    row["key_id"], row["device_id"] = key_id(entry.key), device_id(entry.key.device)
    evidence = {
        "config": _config_text(entry.config),
        "origin": entry.origin.value,
        "incumbent": None if entry.incumbent is None else _config_text(entry.incumbent),
        "toolchain": _toolchain_text(entry.toolchain),
        "run_id": entry.run_id,
        "source": None if entry.source is None else json.dumps(dict(entry.source)),
        **{name: _float(getattr(entry, name)) for name in (*TIME_FIELDS, "created_at")},
    }
    # The digest must not depend on the order of a config's fields.
    canonical = evidence | {
        "config": _canonical(entry.config),
        "incumbent": entry.incumbent and _canonical(entry.incumbent),
    }
    digest = _hash(json.dumps([row["key_id"], *canonical.values()]))
    return row | evidence | {"digest": digest, "triton_release": release_of(entry)}


def read_entry(row: Sequence[Any]) -> Entry:
    """From a row that begins with ENTRY_COLUMNS."""
    values = row[:24]  # a plain tuple, which is quicker to index
    try:  # as `decoding` does, but a context manager for each row would slow a large load
        return Entry(
            Key._make((intern(values[0]), *values[1:6], *_qualifiers(values[6:12]))),
            _config(values[12]),
            Origin.named(values[13]),
            values[14],
            values[15] and _config(values[15]),
            values[16],
            values[17],
            values[18],
            values[19],
            _toolchain(values[20]),
            values[21],
            values[22] and intern(values[22]),
            values[23] and _source(values[23]),
        )
    except UNREADABLE as error:
        raise DamagedRowError(error) from error


def shape_row(shape: Shape) -> Row:
    """The columns that every op's shape has."""
    return {field.name: getattr(shape, field.name) for field in fields(Shape)}


def run_row(run: Run) -> Row:
    settings = {name: value for name, value in run.settings.items() if name not in _SHAPE_SETTINGS}
    pair = run.shape.op, run.shape.variant
    settings |= _FIRST_SPELLINGS.get(pair, {_OP_AND_VARIANT: pair})
    return shape_row(run.shape) | {
        "id": run.id,
        "device_id": device_id(run.device.name),
        "device": device_text(run.device),
        "target": run.target,
        "routing": run.routing,
        "origin": run.origin.value,
        "toolchain": _toolchain_text(run.toolchain),
        "settings": json.dumps(settings),
        "started_at": run.started_at,
        "finished_at": run.finished_at,
    }


@decoding()
def read_run(row: Any) -> Run:
    settings = dict(json.loads(row.settings))
    op, variant = _pop_op_and_variant(settings)
    sizes = row.experts, 1, row.hidden, row.ffn, row.top_k
    key = Key("", *sizes, row.dtype, row.activation, op=op, variant=variant)
    return Run(
        row.id,
        read_device(row.device),
        find_shape(key) or UnknownShape.of(key),
        row.target,
        row.routing,
        Origin.named(row.origin),
        _toolchain(row.toolchain),
        row.started_at,
        settings,
        row.finished_at,
    )


def _pop_op_and_variant(settings: dict[str, Any]) -> tuple[str, str]:
    spelling = {name: settings.pop(name) for name in _SHAPE_SETTINGS & settings.keys()}
    for pair, first_spelling in _FIRST_SPELLINGS.items():
        if spelling == first_spelling:
            return pair
    op, variant = spelling[_OP_AND_VARIANT]
    return op, variant


def trial_row(trial: Trial) -> Row:
    # A compiler's message may hold anything, and PostgreSQL takes neither NUL nor broken UTF-8.
    detail = trial.detail[:MAX_NOTE_LENGTH].replace("\0", " ").encode(errors="replace").decode()
    row = {field.name: getattr(trial, field.name) for field in fields(Trial)}
    config, status = _config_text(trial.config), trial.status.value
    return row | {"config": config, "status": status, "detail": detail}


@decoding()
def read_trial(row: Sequence[Any]) -> Trial:
    run_id, number, tokens, config, status, *rest = row
    return Trial(intern(run_id), number, tokens, _config(config), Status.named(status), *rest)


def device_text(device: Device) -> str:
    return json.dumps(asdict(device_from_record(asdict(device))))


@lru_cache(maxsize=256)
@decoding()
def read_device(text: str) -> Device:
    return device_from_record(json.loads(text))


def _float(value: float | None) -> float | None:
    return None if value is None else float(value)


@once_per_config
def _config_text(config: Config) -> str:
    # In the config's own order, which is the order in which people read its fields.
    return json.dumps(dict(config.items()), separators=(",", ":"))


_canonical = once_per_config(Config.to_json)


@lru_cache(maxsize=65536)
def _config(text: str) -> Config:
    return Config({intern(name): value for name, value in dict(json.loads(text)).items()})


@lru_cache(maxsize=1024)
def _toolchain_text(toolchain: Toolchain) -> str:
    return json.dumps(asdict(toolchain))


@lru_cache(maxsize=1024)
def _toolchain(text: str) -> Toolchain:
    return toolchain_from_record(json.loads(text))


@lru_cache(maxsize=1024)
def _qualifiers(texts: tuple[str, ...]) -> tuple[str, ...]:
    for name, text in zip(Key._fields[6:], texts, strict=True):
        check_name(name, text)
    return texts


@lru_cache(maxsize=4096)
def _source(text: str) -> dict[str, Any]:
    return dict(json.loads(text))
