"""The loop that keeps the GPUs and the compilers busy, from the first trial to the verdicts."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest

from moetune.spec import Config, Origin, Status, Value
from moetune.spec.floor import FLOOR_MARGIN
from moetune.tuner.backend import Backend, Readiness
from moetune.tuner.jobs import DryRun, Fault, Job, Measure, Result, Retime, Rounds, Timing
from moetune.tuner.recorder import RunRecorder
from moetune.tuner.token_state import TokenState

_WINDOW = 24  # proposals held for each token count, so that their kernels compile in parallel
_WIDE_WINDOW = 96  # when none of those can be measured yet
_NOVEL_BATCH = 2  # configs in a dry run that is to find work for idle compilers
_FAMILIAR_BATCH = 6  # and in one of configs whose kernels are probably compiled
_MAX_UNBLAMED = 4  # faults in a row with no config to blame, before a token count is given up
_NEIGHBOURS = 2  # token counts on each side whose fastest configs are tried before the finals
_TICK_S = 0.25  # the longest wait between reports of progress

# The search ends early enough for the finals, which are expected to take this many samples for
# each token count, none shorter than this. No more than their share of the budget is kept.
_FINAL_SAMPLES = 300
_MIN_SAMPLE_US = 300.0
_FINALS_SETUP_S = 0.5
_FINALS_SHARE = 0.25
# Two deadlines, as shares of the time that is left when the search ends.
_DRAIN_SHARE = 0.15  # for the trials in flight
_REQUIRED_SHARE = 0.5  # for the first trials of finalists that have had none

_EXIT_S = 0.6  # of the budget is kept for Python's exit, but no more than these shares of it:
_EXIT_SHARE = 0.04
_REPLAY_EXIT_SHARE = 0.1

_JobSource = Callable[[TokenState], Job | None]


class Driver:
    def __init__(
        self,
        backend: Backend,
        recorder: RunRecorder,
        states: Sequence[TokenState],
        started_at: float,
        budget_s: float,
        tick: Callable[[], None],
    ) -> None:
        """Times are on the monotonic clock. `budget_s` may be infinite."""
        self._backend, self._recorder, self._tick = backend, recorder, tick
        self._states = {state.tokens: state for state in states}  # those not finished
        self._neighbours = {
            state.tokens: states[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
            for index, state in enumerate(states)
        }
        self._budget_s, self._replayed = budget_s, backend.origin == Origin.REPLAYED
        exit_share = _REPLAY_EXIT_SHARE if self._replayed else _EXIT_SHARE
        self._end = started_at + budget_s - min(_EXIT_S, exit_share * budget_s)
        # A token count stays on one GPU, so that all of its times compare.
        gpus = len(backend.idle_gpus())
        self._queues = [deque(states[gpu::gpus]) for gpu in range(gpus)]
        self._window = 1 if self._replayed else _WINDOW
        self._seen_choices: set[tuple[Value | None, ...]] = set()  # in some dry run
        self._hungry = False  # some compiler has nothing to do

    def run(self) -> None:
        costs, start = self._backend.costs, time.monotonic()
        self._loop([self._search_job, self._early_final_job], self._search_deadline)
        closed = time.monotonic()
        costs.search_s = closed - start
        for state in self._states.values():
            state.note_ending()
        # A recording answers at once, so its verdicts need no deadline.
        left_s = math.inf if self._replayed else self._end - closed
        self._drain(closed + _DRAIN_SHARE * left_s)
        for state in self._states.values():
            self._close_search(state)
        # Finals fill the time in which other token counts wait for a compiler.
        self._loop([self._required_job, self._final_job], lambda: closed + _REQUIRED_SHARE * left_s)
        for state in self._states.values():
            state.drop_untried_challengers()
        # No deadline may cost a token count its result. The workers' own limits bound each job.
        self._loop([self._rescue_job, self._final_job], lambda: math.inf)
        costs.finals_s = time.monotonic() - closed

    def _close_search(self, state: TokenState) -> None:
        """It also tries its neighbours' leaders, as the next run would."""
        if not state.search_closed:
            leaders = filter(None, (near.leader for near in self._neighbours[state.tokens]))
            state.close_search([c for c in leaders if self._backend.admit(state.tokens, c)])

    def _drain(self, deadline: float) -> None:
        """Let the last trials end. One that hangs must not use up the time of the finals."""
        while not all(self._backend.idle_gpus()) and (left_s := deadline - time.monotonic()) > 0:
            for job, result in self._backend.wait(min(left_s, _TICK_S)):
                self._take(job, result)
        self._backend.abandon()

    def _search_deadline(self) -> float:
        return self._end - self._reserve_s()

    def _reserve_s(self) -> float:
        timed = (state for state in self._states.values() if state.anchor)
        samples_us = (max(state.best_us, _MIN_SAMPLE_US) for state in timed)
        needed_s = _FINAL_SAMPLES * sum(samples_us) / 1e6 / len(self._queues)
        return (
            0.0
            if self._replayed
            else min(needed_s + _FINALS_SETUP_S, _FINALS_SHARE * self._budget_s)
        )

    def _loop(self, sources: Sequence[_JobSource], deadline: Callable[[], float]) -> None:
        """Hand out jobs until none is left or the time is up. Earlier sources go first."""
        backend = self._backend
        try:
            while (left_s := deadline() - time.monotonic()) > 0:
                self._dispatch(sources)
                # The rest happens while the GPUs work.
                compile_s = backend.costs.compile_cpu_s / max(1, backend.costs.kernels_compiled)
                in_time, was_hungry = left_s > compile_s, self._hungry
                self._hungry = backend.build(self._wanted(search=in_time)) and in_time
                if self._hungry and not was_hungry:
                    self._dispatch(sources)
                self._recorder.commit()
                self._tick()
                if not backend.busy() or self._nothing_awaited():
                    return
                for state in self._states.values():
                    if state.outdated and not self._replayed:
                        self._renew(state, self._window)
                for job, result in backend.wait(min(left_s, _TICK_S)):
                    self._take(job, result)
        finally:
            self._recorder.commit()

    def _nothing_awaited(self) -> bool:
        """Whether only compilers are busy, and with nothing that is still to be tried."""
        return (
            all(self._backend.idle_gpus())
            and not any(state.proposals for state in self._states.values())
            and not self._is_building(self._wanted(search=False))
        )

    def _is_building(self, configs: Iterable[tuple[int, Config]]) -> bool:
        return any(self._backend.readiness(*one) == Readiness.BUILDING for one in configs)

    def _dispatch(self, sources: Sequence[_JobSource]) -> None:
        for gpu, idle in enumerate(self._backend.idle_gpus()):
            if idle and (job := self._next_job(self._queues[gpu], sources)):
                self._backend.submit(gpu, job)

    def _next_job(self, queue: deque[TokenState], sources: Sequence[_JobSource]) -> Job | None:
        """A GPU's token counts take turns."""
        for source in sources:
            for _ in range(len(queue)):
                state = queue[0]
                queue.rotate(-1)
                if state.tokens in self._states and (job := source(state)):
                    return job
        return None

    def _wanted(self, search: bool) -> Iterator[tuple[int, Config]]:
        """Configs in the order that their kernels should be compiled."""
        states = self._states.values()
        for lists in ([t.required for t in states], [t.proposals for t in states if search]):
            for rank in zip_longest(*lists):
                yield from ((t.tokens, c) for t, c in zip(states, rank, strict=True) if c)

    def _renew(self, state: TokenState, window: int) -> None:
        start = time.monotonic()
        state.renew(window, self._recorder.trial_count)
        self._backend.costs.proposing_s += time.monotonic() - start

    def _choices(self, state: TokenState, config: Config) -> set[tuple[Value | None, ...]]:
        """The config's choice in each part, in a form that compares across token counts."""
        parts = state.search.space.fields if state.search else ()
        return {(*fields[:1], *map(config.get, fields)) for fields in parts}

    def _dry_run(self, state: TokenState, configs: Sequence[Config]) -> DryRun:
        for config in configs:
            self._seen_choices |= self._choices(state, config)
        return DryRun(state.tokens, configs)

    def _measure(self, state: TokenState, config: Config) -> Measure:
        if state.search:
            state.search.require(config)
        if state.anchor is None or (anchor_us := state.latencies_us[state.anchor]) is None:
            return Measure(state.tokens, config)
        return Measure(state.tokens, config, state.anchor, state.best_us / anchor_us)

    def _required_job(self, state: TokenState) -> Job | None:
        if state.unblamed and (retry := state.unblamed[-1]) and retry not in state.latencies_us:
            return self._measure(state, retry)
        configs = [config for config in state.required if config != state.deferred]
        readiness = {config: self._backend.readiness(state.tokens, config) for config in configs}
        if unknown := [c for c in configs if readiness[c] == Readiness.NEEDS_DRY_RUN]:
            return self._dry_run(state, unknown)
        for config in configs:
            if config not in state.latencies_us and readiness[config] != Readiness.BUILDING:
                return self._measure(state, config)
        return None

    def _search_job(self, state: TokenState) -> Job | None:
        if job := self._required_job(state):
            return job
        if state.outdated:
            self._renew(state, self._window)
        job = self._proposal_job(state)
        if job is None and not self._replayed and state.room > 0:
            # Deeper proposals, or what the other token counts have compiled since, may be ready.
            news = self._recorder.trial_count - state.renewed_at >= len(self._states)
            while job is None and (news or state.outdated or self._can_widen(state)):
                self._renew(state, _WIDE_WINDOW)
                job, news = self._proposal_job(state), False
        return job

    @staticmethod
    def _can_widen(state: TokenState) -> bool:
        return state.window < min(_WIDE_WINDOW, state.room)

    def _proposal_job(self, state: TokenState) -> Job | None:
        """Feed the compilers if they are idle, else measure the best proposal that is compiled."""
        # Proposals that have had no dry run:
        novel: list[Config] = []  # with a choice that is new to this run, so it must be compiled
        familiar: list[Config] = []  # whose choices have all been seen in other configs
        ready = None
        for config in list(state.proposals):
            readiness = self._backend.readiness(state.tokens, config)
            if readiness == Readiness.SUSPECT and config not in state.required:
                state.dismiss(config)
                state.outdated = True
            elif readiness == Readiness.READY and not familiar:
                ready = ready or config
            elif readiness == Readiness.NEEDS_DRY_RUN:
                if not self._choices(state, config) <= self._seen_choices:
                    novel.append(config)
                elif not ready:
                    familiar.append(config)
            if not self._hungry and (ready or len(familiar) >= _FAMILIAR_BATCH):
                break
        if self._hungry and novel:
            return self._dry_run(state, novel[:_NOVEL_BATCH])
        if ready and state.room > 0:
            return self._measure(state, ready)
        return self._dry_run(state, familiar[:_FAMILIAR_BATCH]) if familiar else None

    def _early_final_job(self, state: TokenState) -> Job | None:
        """Once its neighbours have nothing more to teach it, a settled search need not wait."""
        if not state.search_closed:
            if not all(near.settled for near in self._neighbours[state.tokens]):
                return None
            state.note_ending()
            self._close_search(state)
        if job := self._required_job(state):
            return job
        # Finals that outlast the search would be abandoned with its last trials.
        in_time = time.monotonic() + self._finals_allowance_s() <= self._search_deadline()
        return self._final_job(state) if in_time else None

    def _rescue_job(self, state: TokenState) -> Job | None:
        state.replace_failed_contenders()
        return self._required_job(state)

    def _final_job(self, state: TokenState) -> Job | None:
        if state.owed or not state.contenders:
            return None
        if self._is_building((state.tokens, config) for config in state.contenders):
            return None
        seconds = self._finals_allowance_s()
        if seconds <= 0 and not self._replayed:
            state.finalists = 1
        return Retime(state.tokens, state.contenders, seconds, state.stop_rule is not None)

    def _finals_allowance_s(self) -> float:
        """One token count's share of the time that is left."""
        return (self._end - time.monotonic()) / math.ceil(len(self._states) / len(self._queues))

    def _take(self, job: Job, result: Result) -> None:
        state = self._states[job.tokens]
        if isinstance(result, Rounds):
            self._recorder.conclude(state, result)
            del self._states[job.tokens]
        elif isinstance(result, Fault):
            self._take_fault(state, job, result)
        elif isinstance(job, Measure):
            self._take_timing(state, job, result)

    def _take_timing(self, state: TokenState, job: Measure, timing: Timing) -> None:
        latency_us, floor_us = timing.latency_us, timing.floor_us
        if floor_us and latency_us < FLOOR_MARGIN * floor_us:
            detail = f"{latency_us:.1f} us is below the floor of {floor_us:.1f} us"
            self._recorder.record_fault(state, job.config, Fault(Status.BELOW_FLOOR, detail))
            return
        if job.anchor and timing.anchor_us and (first_us := state.latencies_us[job.anchor]):
            latency_us *= first_us / timing.anchor_us
        self._recorder.record(state, job.config, latency_us)

    def _take_fault(self, state: TokenState, job: Job, fault: Fault) -> None:
        tried = job.config if isinstance(job, Measure) else None
        if isinstance(job, Retime) and fault.config is not None:
            self._recorder.record_fault(state, fault.config, fault, final=True)
            state.unblamed.clear()
        elif tried is not None and fault.config == tried:
            self._recorder.record_fault(state, tried, fault)
            state.unblamed.clear()
        elif len(state.unblamed) + 1 >= _MAX_UNBLAMED:
            state.last_fault = str(fault)
            del self._states[job.tokens]
        else:
            # Nobody is to blame yet: the job gets a second chance, in a fresh worker.
            if tried is not None and tried in state.unblamed:
                self._recorder.record_fault(state, tried, fault)
            state.unblamed.append(tried)
            next(queue for queue in self._queues if state in queue).rotate(1)
