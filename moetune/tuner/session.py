"""One run, from a started backend to its report."""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from moetune.db.store import Store
from moetune.ops import find_shape
from moetune.spec import Origin, Run, device_id
from moetune.tuner import earlier_runs
from moetune.tuner.backend import Backend
from moetune.tuner.driver import Driver
from moetune.tuner.jobs import Setup
from moetune.tuner.recorder import RunRecorder
from moetune.tuner.report import OnProgress, Progress, TuneReport
from moetune.tuner.request import TuneRequest
from moetune.tuner.search import Search, connect
from moetune.tuner.stopping import StopRule
from moetune.tuner.token_state import TokenState

_OLD_FINALISTS = 3
_STARTUP_SHARE = 0.75  # of the budget, above which the user is told
_OVERRUN = 1.1  # the same, for the whole run
_COMPILE_COST = 3  # in trials; low, because compiling overlaps with measuring


def run_session(
    backend: Backend,
    request: TuneRequest,
    store: Store,
    started_at: float,
    progress: OnProgress | None = None,
    *,
    search: bool = True,
) -> TuneReport:
    """Tune; without `search`, only re-time the stored winners beside their old finalists."""
    setup = backend.start()
    budget_s, cap = request.limits()
    run = _new_run(backend, setup, request, search)
    states = _states(backend, setup, run, store, cap or math.inf, search)
    if search:
        _add_searches(backend, run, store, states, request)
    interrupted = earlier_runs.interrupted_runs(store, run)
    earlier_runs.resume(store, interrupted, {state.tokens: state for state in states})
    run = replace(run, settings={**run.settings, "resumes": [one.id for one in interrupted]})
    store.start_run(run)
    recorder, costs = RunRecorder(run, store, backend.costs), backend.costs

    def tick() -> None:
        if progress:
            tried = sum(len(state.latencies_us) for state in states)
            spent = (time.monotonic() - started_at) / (budget_s or math.inf)
            done = min(1.0, max(spent, tried / len(states) / (cap or math.inf)))
            progress(Progress(done, tried, costs.kernels_compiled))

    costs.startup_s = time.monotonic() - started_at
    Driver(backend, recorder, states, started_at, budget_s or math.inf, tick).run()
    results = sorted(recorder.results, key=lambda result: result.entry.key.tokens)
    concluded = {result.entry.key.tokens for result in results}
    missing = {t.tokens: _why_missing(t) for t in states if t.tokens not in concluded}
    # Otherwise the same command goes on from here.
    if all(state.hopeless for state in states if state.tokens in missing):
        for ended in (*interrupted, run):
            store.finish_run(ended.id)
        run = replace(run, finished_at=time.time())
    costs.total_s = time.monotonic() - started_at
    if budget_s and costs.startup_s > _STARTUP_SHARE * budget_s:
        recorder.warnings.append(
            f"start-up took {costs.startup_s:.1f} s of the {budget_s:g} s, "
            "so little was searched; raise --budget"
        )
    elif budget_s and costs.total_s > _OVERRUN * budget_s:
        recorder.warnings.append(
            f"checking a result for every token count took the run to {costs.total_s:.1f} s of "
            f"the {budget_s:g} s; raise --budget"
        )
    if request.early_stop and not _stops_early(backend, request):
        recorder.warnings.append(f"the {backend.sampler} sampler cannot stop early")
    warnings = list(dict.fromkeys([*setup.warnings, *recorder.warnings]))
    return TuneReport(run, results, missing, recorder.failures, warnings, costs)


def _stops_early(backend: Backend, request: TuneRequest) -> bool:
    """Only the model can say what the untried configs may gain."""
    return request.stops_early() and backend.sampler == "model"


def _new_run(backend: Backend, setup: Setup, request: TuneRequest, search: bool) -> Run:
    budget_s, cap = request.limits()
    settings = {
        "command": "tune" if search else "revalidate",
        "tokens": list(backend.tokens),
        "seed": request.seed,
        "sampler": backend.sampler if search else None,
        "budget_s": budget_s,
        "trials": cap,
        "early_stop": search and _stops_early(backend, request),
        "sweep": backend.source,
        "routing_file": backend.routing.path,
    }
    return Run(
        id=uuid.uuid4().hex,
        device=setup.device,
        shape=backend.shape,
        target=backend.target.name,
        routing=backend.routing.name,
        origin=backend.origin,
        toolchain=setup.toolchain,
        started_at=time.time(),
        settings=settings,
    )


def _states(
    backend: Backend, setup: Setup, run: Run, store: Store, cap: float, search: bool
) -> list[TokenState]:
    stored = {tokens: store.best(run.key(tokens), run.toolchain) for tokens in backend.tokens}
    # A replayed row is no incumbent for a measurement, nor the other way round.
    alike = {t: entry for t, entry in stored.items() if entry and entry.origin == run.origin}
    # A replayed search depends on its seed alone, so that running it again changes nothing.
    repeatable = search and run.origin == Origin.REPLAYED
    finalists = {} if repeatable else earlier_runs.old_finalists(store, alike.values())
    states = []
    for tokens in backend.tokens:
        default = incumbent = setup.defaults.get(tokens)
        if tokens in alike:
            incumbent = backend.admit(tokens, alike[tokens].config) or default
        admitted = (backend.admit(tokens, config) for config in finalists.get(tokens, ()))
        seeds = [config for config in admitted if config and config != incumbent]
        required = list(dict.fromkeys(filter(None, [incumbent, default, *seeds[:_OLD_FINALISTS]])))
        required = required[: int(min(cap, len(required)))]
        deferred = incumbent if repeatable and incumbent != default else None
        states.append(
            TokenState(tokens, stored[tokens], incumbent, default, required, cap, deferred)
        )
    return states


def _add_searches(
    backend: Backend, run: Run, store: Store, states: Sequence[TokenState], request: TuneRequest
) -> None:
    replayed, device = run.origin == Origin.REPLAYED, device_id(run.device.name)
    known = [
        (entry.key, entry.config, entry.latency_us)
        for entry in store.table().entries
        # A replay must not see what an earlier one found in the same sweep.
        if not (
            replayed
            and device_id(entry.key.device) == device
            and find_shape(entry.key) == run.shape
        )
    ]
    for state in states:
        problem = backend.target, run.device, run.shape, state.tokens
        space, base = backend.space(state.tokens), backend.base(state.tokens)
        state.search = Search(*problem, base, space, request.seed, known, sampler=backend.sampler)
        if _stops_early(backend, request):
            state.stop_rule = StopRule(state.search)
    searches = [state.search for state in states if state.search]
    connect(searches, 0 if replayed else _COMPILE_COST)


def _why_missing(state: TokenState) -> str:
    last = f"; the last failure was {state.last_fault}" if state.last_fault else ""
    return f"no config could be verified{last}"
