"""Recorded sweeps: a CSV file with one row for each config tried at each token count."""

import csv
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from moetune.errors import InputError
from moetune.files.csv_rows import (
    CsvFile,
    column_id,
    decimal,
    guard,
    parse_csv,
    unguard,
    whole_number,
)
from moetune.files.text import MIB, read_text, write_atomic
from moetune.spec import (
    MAX_TOKENS,
    Config,
    Shape,
    Status,
    Value,
    check_name,
    check_size,
    device_id,
)
from moetune.spec.devices import cautious_device
from moetune.targets import get_target

LIMIT_BYTES = 32 * MIB
MAX_CONFIG_COLUMNS = 64
SHIPPED_SWEEPS = Path(__file__).parents[1] / "data" / "sweeps"

_LAYER = ("device", "target", "triton", "dtype", "activation", "E", "top_k", "H", "F")
_TIMES = ("latency_us", "retimed_us", "compile_s")
_NOT_CONFIG = {column_id(title) for title in (*_LAYER, "T", "status", *_TIMES)}
_REQUIRED = ("device", "target", "e", "top_k", "h", "f", "t", "status", "latency_us")
_STATUSES = {
    **{status.value: status for status in Status},
    "shared_memory": Status.OUT_OF_RESOURCES,
    "not_tried": Status.OUT_OF_RESOURCES,
}
_SWITCHES = {"true": True, "false": False}


class Measurement(NamedTuple):
    """What became of one config at one token count. Only an OK one has a latency."""

    status: Status
    latency_us: float | None = None
    retimed_us: float | None = None  # by another method: never compare it with latency_us
    compile_s: float | None = None


@dataclass(frozen=True)
class Sweep:
    """One target's kernel on one device and shape."""

    device: str
    target: str
    shape: Shape
    triton: str | None
    columns: tuple[str, ...]  # the config's fields
    measurements: Mapping[int, Mapping[Config, Measurement]]  # by token count

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(sorted(self.measurements))

    def latencies_us(self, tokens: int) -> dict[Config, float]:
        """The configs that ran at this token count."""
        found = self.measurements[tokens].items()
        return {config: m.latency_us for config, m in found if m.latency_us is not None}


class _Layer(NamedTuple):
    device: str
    target: str
    shape: Shape
    triton: str | None


def _located(path: Path) -> Path:
    """The file itself, or else the sweep of that name in the package."""
    if os.path.lexists(path) or path.parent != Path():
        return path
    shipped = {file.name.removesuffix(".csv.gz"): file for file in SHIPPED_SWEEPS.glob("*.csv.gz")}
    if found := shipped.get(path.name.removesuffix(".csv.gz")):
        return found
    names = ", ".join(sorted(shipped))
    raise InputError(f"cannot read {path}: it is neither a file nor a shipped sweep ({names})")


def read_sweep(path: str | Path) -> Sweep:
    """Read a sweep's file, or a shipped one by name. Columns not the format's are the config's."""
    file = parse_csv(read_text(_located(Path(path)), LIMIT_BYTES), str(path), _REQUIRED)
    columns = [id_ for id_ in file.titles if id_ not in _NOT_CONFIG]
    if not 1 <= len(columns) <= MAX_CONFIG_COLUMNS:
        raise InputError(f"{path} must have from 1 to {MAX_CONFIG_COLUMNS} config columns")
    layer_cells = itemgetter(*(id_ for id_ in map(column_id, _LAYER) if id_ in file.titles))
    config_cells = itemgetter(*columns)
    # Rows repeat the same few layers and configs, so each spelling is parsed once.
    layers: dict[object, _Layer] = {}
    configs: dict[object, Config] = {}
    measurements: dict[int, dict[Config, Measurement]] = {}
    spellings: dict[str, str] = {}
    for line, row in file.rows:
        try:
            if (cells := layer_cells(row)) not in layers:
                layers[cells] = _layer(row, next(iter(layers.values()), None))
                spellings = _spellings(layers[cells])
            if (cells := config_cells(row)) not in configs:
                configs[cells] = _config(row, columns, spellings)
            check_size("T", tokens := whole_number(row["t"], "T"), MAX_TOKENS)
            found = _measurement(row, file)
            if measurements.setdefault(tokens, {}).setdefault(configs[cells], found) != found:
                raise InputError(
                    f"an earlier line has another result for this config at T={tokens}"
                )
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not layers:
        raise InputError(f"{path} has no rows")
    used = {name for config in configs.values() for name in config}
    names = (spellings.get(id_, id_) for id_ in columns)
    fields = tuple(name for name in names if name in used)
    return Sweep(*next(iter(layers.values())), fields, measurements)


def _layer(row: Mapping[str, str], first: _Layer | None) -> _Layer:
    device, target = " ".join(unguard(row["device"]).split()), row["target"].casefold()
    check_name("device", device)
    if not device_id(device):
        raise InputError("device must be a name, not empty")
    get_target(target)
    e, top_k, h, f = (whole_number(row[column_id(name)], name) for name in _LAYER[-4:])
    dtype, activation = row.get("dtype") or "bf16", row.get("activation") or "silu"
    shape = Shape(e, top_k, h, f, dtype.casefold(), activation.casefold())
    layer = _Layer(device, target, shape, unguard(row.get("triton", "")) or None)
    if first and (device_id(device), *layer[1:]) != (device_id(first.device), *first[1:]):
        raise InputError("a sweep holds one device, target, shape and Triton; this row has another")
    return layer


def _spellings(layer: _Layer) -> dict[str, str]:
    """The target's config fields by their column ids, since titles may be in any letter case."""
    fields = get_target(layer.target).config_fields(cautious_device(layer.device), layer.shape)
    return {column_id(name): name for name in fields}


def _config(row: Mapping[str, str], columns: Sequence[str], spellings: Mapping[str, str]) -> Config:
    values: dict[str, Value] = {}
    for id_ in columns:
        name = spellings.get(id_, id_)
        switch = _SWITCHES.get(row[id_].casefold())
        try:
            values[name] = whole_number(row[id_], name) if switch is None else switch
        except InputError:
            # An empty cell omits a field, and text under any other title is a remark.
            if row[id_] and id_ in spellings:
                raise
    if not values:
        raise InputError("the row has no config")
    return Config(values)


def _measurement(row: Mapping[str, str], file: CsvFile) -> Measurement:
    status = _STATUSES.get(row["status"]) or _STATUSES.get(column_id(row["status"]))
    if status is None:
        raise InputError(f"status must be one of {', '.join(_STATUSES)}, not {row['status']!r:.80}")
    times: list[float | None] = []
    for name in _TIMES:
        is_latency = name != "compile_s"
        cell = row.get(name) if status is Status.OK or not is_latency else None
        times.append(value := decimal(cell, name, file.delimiter) if cell else None)
        if value is not None and (not 0 <= value < math.inf or (is_latency and value == 0)):
            raise InputError(f"{name} must be a positive number, not {cell!r:.80}")
    if status is Status.OK and times[0] is None:
        raise InputError("status is ok, but latency_us is empty")
    return Measurement(status, *times)


def write_sweep(sweep: Sweep, path: str | Path) -> None:
    """Write a sweep as CSV, which `read_sweep` reads back unchanged."""
    shape = sweep.shape
    layer = (
        guard(sweep.device), sweep.target, guard(sweep.triton or ""), shape.dtype, shape.activation,
        shape.experts, shape.top_k, shape.hidden, shape.ffn,
    )  # fmt: skip
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*_LAYER, "T", *map(guard, sweep.columns), "status", *_TIMES))
    for tokens in sweep.tokens:
        for config, measurement in sweep.measurements[tokens].items():
            writer.writerow((*layer, tokens, *map(config.get, sweep.columns), *measurement))
    write_atomic(path, text.getvalue())
