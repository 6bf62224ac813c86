"""One run, from a started lab to its report."""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from moetune.db.store import Store
from moetune.spec import Origin, Run, device_id
from moetune.tuner import past
from moetune.tuner.driver import Driver
from moetune.tuner.jobs import Setup
from moetune.tuner.lab import Lab
from moetune.tuner.ledger import Ledger
from moetune.tuner.report import OnProgress, Progress, TuneReport
from moetune.tuner.request import TuneRequest
from moetune.tuner.search import Search, connect
from moetune.tuner.track import Track

_OLD_FINALISTS = 3
_STARTUP_SHARE = 0.75  # of the budget, above which the user is told
_COMPILE_COST = 3  # in trials; low, because compiling overlaps with measuring


def run_session(
    lab: Lab,
    request: TuneRequest,
    store: Store,
    started_at: float,
    progress: OnProgress | None = None,
    *,
    search: bool = True,
) -> TuneReport:
    """Tune; without `search`, only re-time the stored winners beside their old finalists."""
    setup = lab.start()
    budget_s, cap = request.limits()
    settings = {
        "command": "tune" if search else "revalidate",
        "tokens": list(lab.tokens),
        "seed": request.seed,
        "budget_s": budget_s,
        "trials": cap,
        "sweep": lab.source,
        "routing_file": lab.routing.path,
    }
    run = Run(
        uuid.uuid4().hex, setup.device, lab.shape, lab.target, lab.routing.name,
        lab.origin, setup.toolchain, time.time(), settings,
    )  # fmt: skip
    tracks = _tracks(lab, setup, run, store, cap or math.inf, search)
    if search:
        _add_searches(lab, run, store, tracks, request.seed)
    interrupted = past.interrupted_runs(store, run)
    past.resume(store, interrupted, {track.tokens: track for track in tracks})
    run = replace(run, settings=settings | {"resumes": [earlier.id for earlier in interrupted]})
    store.start_run(run)
    ledger, costs = Ledger(run, store, lab.costs), lab.costs

    def tick() -> None:
        if progress:
            tried = sum(len(track.latencies_us) for track in tracks)
            spent = (time.monotonic() - started_at) / (budget_s or math.inf)
            done = min(1.0, max(spent, tried / len(tracks) / (cap or math.inf)))
            progress(Progress(done, tried, costs.kernels_compiled))

    costs.startup_s = time.monotonic() - started_at
    Driver(lab, ledger, tracks, started_at, budget_s or math.inf, tick).run()
    results = sorted(ledger.results, key=lambda result: result.entry.key.tokens)
    concluded = {result.entry.key.tokens for result in results}
    missing = {t.tokens: _why_missing(t) for t in tracks if t.tokens not in concluded}
    # Otherwise the same command goes on from here.
    if all(track.hopeless for track in tracks if track.tokens in missing):
        for ended in (*interrupted, run):
            store.finish_run(ended.id)
        run = replace(run, finished_at=time.time())
    costs.total_s = time.monotonic() - started_at
    if budget_s and costs.startup_s > _STARTUP_SHARE * budget_s:
        ledger.warnings.append(
            f"start-up took {costs.startup_s:.1f} s of the {budget_s:g} s, "
            "so little was searched; raise --budget"
        )
    warnings = list(dict.fromkeys([*setup.warnings, *ledger.warnings]))
    return TuneReport(run, results, missing, ledger.failures, warnings, costs)


def _tracks(
    lab: Lab, setup: Setup, run: Run, store: Store, cap: float, search: bool
) -> list[Track]:
    stored = {tokens: store.best(run.key(tokens)) for tokens in lab.tokens}
    # A replayed row is no incumbent for a measurement, nor the other way round.
    alike = {t: entry for t, entry in stored.items() if entry and entry.origin == run.origin}
    # A replayed search depends on its seed alone, so that running it again changes nothing.
    repeatable = search and run.origin == Origin.REPLAYED
    finalists = {} if repeatable else past.old_finalists(store, alike.values())
    tracks = []
    for tokens in lab.tokens:
        default = incumbent = setup.defaults.get(tokens)
        if tokens in alike and lab.accepts(tokens, alike[tokens].config):
            incumbent = alike[tokens].config
        seeds = [c for c in finalists.get(tokens, ()) if c != incumbent and lab.accepts(tokens, c)]
        required = list(dict.fromkeys(filter(None, [incumbent, default, *seeds[:_OLD_FINALISTS]])))
        required = required[: int(min(cap, len(required)))]
        deferred = incumbent if repeatable and incumbent != default else None
        tracks.append(Track(tokens, stored[tokens], incumbent, default, required, cap, deferred))
    return tracks


def _add_searches(lab: Lab, run: Run, store: Store, tracks: Sequence[Track], seed: int) -> None:
    replayed, device = run.origin == Origin.REPLAYED, device_id(run.device.name)
    known = [
        (entry.key, entry.config, entry.latency_us)
        for entry in store.table().entries
        if not (replayed and device_id(entry.key.device) == device and entry.key.shape == run.shape)
    ]
    searches = []
    for track in tracks:
        space, base = lab.space(track.tokens), lab.base(track.tokens)
        track.parts = [tuple(choices[0]) for choices in space.values() if choices]
        track.search = Search(
            run.target, run.device, run.shape, track.tokens, base, space, seed, known
        )
        searches.append(track.search)
    connect(searches, 0 if replayed else _COMPILE_COST)


def _why_missing(track: Track) -> str:
    if track.last_fault and (track.mishaps or not track.contenders):
        return f"no config could be verified; the last failure was {track.last_fault}"
    return "the budget ended before its finals; run the command again to resume, or raise --budget"
