"""Recorded sweeps: a CSV file with one row for each config tried at each token count."""

import csv
import gzip
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moetune.spec import Config, Shape, Status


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


_KEY = ("device", "target", "triton", "dtype", "activation", "E", "top_k", "H", "F", "T")
_RESULT = ("status", "compile_s", "latency_us", "retimed_us")
_STATUSES = {"shared_memory": Status.OUT_OF_RESOURCES, "not_tried": Status.OUT_OF_RESOURCES}


def read_sweep(path: Path) -> Sweep:
    """Read a sweep, gzipped or not."""
    data = Path(path).read_bytes()
    text = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text)))
    first = rows[0]
    columns = tuple(name for name in first if name not in _KEY + _RESULT)
    measurements: dict[int, dict[Config, Measurement]] = {}
    for row in rows:
        times = (
            float(row[n]) if row.get(n) else None for n in ("latency_us", "retimed_us", "compile_s")
        )
        status = _STATUSES.get(row["status"]) or Status(row["status"])
        config = Config({name: int(row[name]) for name in columns})
        measurements.setdefault(int(row["T"]), {})[config] = Measurement(status, *times)
    sizes = (int(first[name]) for name in ("E", "top_k", "H", "F"))
    shape = Shape(*sizes, first["dtype"], first.get("activation") or "silu")
    return Sweep(first["device"], first["target"], shape, first["triton"], columns, measurements)
