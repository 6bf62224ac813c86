"""Bring stale rows up to date by re-timing their finalists, with no new search."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from moetune.db.store import Store
from moetune.errors import InputError
from moetune.spec import OPS, Entry, Origin, Shape, device_id
from moetune.tuner.jobs import Setup
from moetune.tuner.live import LiveLab, start_zygote
from moetune.tuner.replay import ReplayLab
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
            if entry.origin == Origin.MEASURED:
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
        lab = ReplayLab(request)
        rows = [
            entry
            for entry in entries
            if (entry.origin, entry.key.target) == (Origin.REPLAYED, lab.target)
            and entry.key.shape == lab.shape
            and entry.key.tokens in lab.tokens
        ]
        if stale := self._stale(rows, lab.start()):
            lab.tokens = _tokens(stale)
            self._retime(lab, replace(request, trials=_UNLIMITED_TRIALS), time.monotonic())
        return self.outcome

    def _with_zygote(self, zygote: Zygote, entries: list[Entry]) -> None:
        setup: Setup | None = None
        for request, rows in self._requests(entries):
            # Only a worker can name the device and toolchain, so the first layer always starts one.
            if setup is not None and not (rows := self._stale(rows, setup)):
                continue
            started_at = time.monotonic()
            with closing(LiveLab(replace(request, tokens=_tokens(rows)), zygote)) as lab:
                if setup is None:
                    setup = lab.start()
                    rows = self._stale(rows, setup)
                if rows:
                    lab.tokens = _tokens(rows)
                    self._retime(lab, request, started_at)

    def _requests(self, entries: list[Entry]) -> Iterator[tuple[TuneRequest, list[Entry]]]:
        layers: dict[tuple[Shape, str], list[Entry]] = {}
        for entry in entries:
            if entry.key.shape is not None and entry.key.op in OPS:
                layers.setdefault((entry.key.shape, entry.key.routing), []).append(entry)
        for (shape, name), rows in layers.items():
            run = self.store.run(rows[0].run_id or "")
            settings = run.settings if run else {}
            routing = str(settings.get("routing_file") or name)
            try:
                if parse_routing(routing, shape).name != name:
                    raise InputError(f"{routing} has changed")
                seed = settings.get("seed")
                request = TuneRequest(
                    shape, None, rows[0].key.target, trials=_UNLIMITED_TRIALS, routing=routing,
                    seed=seed if isinstance(seed, int) else 0, gpus=self.gpus,
                )  # fmt: skip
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
            elif self.everything or entry.toolchain.differences(setup.toolchain):
                stale.append(entry)
            else:
                self.outcome.fresh += 1
        return stale

    def _retime(self, lab: LiveLab | ReplayLab, request: TuneRequest, started_at: float) -> None:
        report = run_session(lab, request, self.store, started_at, self.progress, search=False)
        self.outcome.reports.append(report)


def _tokens(entries: Iterable[Entry]) -> tuple[int, ...]:
    return tuple(sorted({entry.key.tokens for entry in entries}))
