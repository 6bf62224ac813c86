"""Bring stale rows up to date by re-timing their finalists, with no new search."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.ops import find_shape, shape_of
from moetune.spec import Entry, Origin, Shape, device_id
from moetune.targets import get_target, target_names
from moetune.tuner.gpu_backend import GpuBackend, start_zygote
from moetune.tuner.jobs import Setup
from moetune.tuner.replay_backend import ReplayBackend
from moetune.tuner.report import OnProgress, TuneReport
from moetune.tuner.request import TuneRequest
from moetune.tuner.routing import parse_routing
from moetune.tuner.session import run_session
from moetune.tuner.workers.processes import Zygote

_UNLIMITED_TRIALS = 100  # more than a row's finalists, so that no default budget applies


@dataclass
class Revalidation:
    """The runs that re-timed rows, and the rows that were left alone."""

    reports: list[TuneReport] = field(default_factory=list)
    fresh: int = 0
    skipped: list[tuple[Entry, str]] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        runs = [report.to_dict() for report in self.reports]
        return {
            "revalidated": sum(len(report.results) for report in self.reports),
            "fresh": self.fresh,
            "skipped": [
                {**entry.key._asdict(), "reason": reason} for entry, reason in self.skipped
            ],
            "runs": runs,
        }


@dataclass
class Revalidator:
    """Re-times the stale ones among some entries. With `everything`, the others too."""

    store: Store
    everything: bool = False
    gpus: tuple[int, ...] | None = (0,)
    progress: OnProgress | None = None
    start: Callable[[str], Zygote] = start_zygote
    outcome: Revalidation = field(default_factory=Revalidation)

    def on_gpu(self, entries: Iterable[Entry]) -> Revalidation:
        """Re-time measured rows, of the layers that this machine's GPU and engines can run."""
        measured = []
        for entry in entries:
            if entry.origin == Origin.MEASURED and not _is_known(entry):
                self.outcome.skipped.append((entry, "its target or its layer is unknown here"))
            elif entry.origin == Origin.MEASURED:
                measured.append(entry)
            elif entry.origin == Origin.REPLAYED:
                self.outcome.skipped.append((entry, "replayed; give --replay SWEEP, or tune it"))
        targets = sorted({entry.key.target for entry in measured})
        for target in targets:
            rows = [entry for entry in measured if entry.key.target == target]
            try:
                zygote = self.start(target)
            except InputError as error:  # the engine is not installed
                if len(targets) == 1:
                    raise
                self.outcome.skipped += [(entry, str(error)) for entry in rows]
                continue
            with closing(zygote):
                self._with_zygote(zygote, rows)
        return self.outcome

    def from_sweep(self, request: TuneRequest, entries: Iterable[Entry]) -> Revalidation:
        """Re-time the replayed rows of a sweep's layer from that sweep."""
        backend = ReplayBackend(request)
        rows = [
            entry
            for entry in entries
            if (entry.origin, entry.key.target) == (Origin.REPLAYED, backend.target.name)
            and find_shape(entry.key) == backend.shape
            and entry.key.tokens in backend.tokens
        ]
        if stale := self._stale(rows, backend.start()):
            backend.tokens = _tokens(stale)
            self._retime(backend, replace(request, trials=_UNLIMITED_TRIALS), time.monotonic())
        return self.outcome

    def _with_zygote(self, zygote: Zygote, entries: list[Entry]) -> None:
        setup: Setup | None = None
        for request, rows in self._requests(entries):
            # Only a worker can name the device and toolchain, so the first layer always starts one.
            if setup is not None and not (rows := self._stale(rows, setup)):
                continue
            started_at = time.monotonic()
            with closing(GpuBackend(replace(request, tokens=_tokens(rows)), zygote)) as backend:
                if setup is None:
                    setup = backend.start()
                    rows = self._stale(rows, setup)
                if rows:
                    backend.tokens = _tokens(rows)
                    self._retime(backend, request, started_at)

    def _requests(self, entries: list[Entry]) -> Iterator[tuple[TuneRequest, list[Entry]]]:
        layers: dict[tuple[Shape, str], list[Entry]] = {}
        for entry in entries:
            layers.setdefault((shape_of(entry.key), entry.key.routing), []).append(entry)
        for (shape, name), rows in layers.items():
            run = self.store.run(rows[0].run_id or "")
            settings = run.settings if run else {}
            routing = str(settings.get("routing_file") or name)
            try:
                if parse_routing(routing, shape).name != name:
                    raise InputError(f"{routing} has changed")
                seed = settings.get("seed")
                request = TuneRequest(
                    shape,
                    None,
                    rows[0].key.target,
                    trials=_UNLIMITED_TRIALS,
                    routing=routing,
                    seed=seed if isinstance(seed, int) else 0,
                    gpus=self.gpus,
                )
            except InputError as error:
                self.outcome.skipped += [
                    (row, f"its run cannot be repeated: {error}") for row in rows
                ]
            else:
                yield request, rows

    def _stale(self, entries: list[Entry], setup: Setup) -> list[Entry]:
        stale = []
        for entry in entries:
            if device_id(entry.key.device) != device_id(setup.device.name):
                self.outcome.skipped.append((entry, f"this device is {setup.device.name}"))
            elif self.everything or get_target(entry.key.target).why_stale(entry, setup.toolchain):
                stale.append(entry)
            else:
                self.outcome.fresh += 1
        return stale

    def _retime(
        self, backend: GpuBackend | ReplayBackend, request: TuneRequest, started_at: float
    ) -> None:
        report = run_session(backend, request, self.store, started_at, self.progress, search=False)
        self.outcome.reports.append(report)


def _is_known(entry: Entry) -> bool:
    """A row may be a later release's, or of a target that is not installed."""
    return entry.key.target in target_names() and find_shape(entry.key) is not None


def _tokens(entries: Iterable[Entry]) -> tuple[int, ...]:
    return tuple(sorted({entry.key.tokens for entry in entries}))
