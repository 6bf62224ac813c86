"""The loop that keeps the GPUs and the compilers busy, from the first trial to the verdicts."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from moetune.spec import Config, Origin, Status, Value
from moetune.spec.floor import FLOOR_MARGIN
from moetune.tuner.jobs import Fault, Job, Measure, Plan, Result, Retime, Rounds, Timing
from moetune.tuner.lab import Lab, Readiness
from moetune.tuner.ledger import Ledger
from moetune.tuner.track import Track

_WINDOW, _WIDE_WINDOW = 24, 96  # proposals per token count; wide when those are not enough
_PLAN_BATCH, _NOVEL_BATCH = 6, 2
_MAX_MISHAPS = 4
_NEIGHBOURS = 2  # on each side
_TICK_S = 0.25

# What the finals are expected to take, and the most that is set aside for them.
_FINAL_SAMPLES, _MIN_SAMPLE_US, _FINALS_SHARE = 300, 300.0, 0.25
# Of that time, how much may pass in the last trials, and then in the finalists' first ones.
_DRAIN_SHARE, _REQUIRED_SHARE = 0.15, 0.5
_EXIT_S, _GRACE = 0.6, 0.04
_REPLAY_EXIT_SHARE = 0.1  # a replay's budget may be a few seconds, and Python takes a while to exit


class Driver:
    def __init__(
        self,
        lab: Lab,
        ledger: Ledger,
        tracks: Sequence[Track],
        started_at: float,
        budget_s: float,
        tick: Callable[[], None],
    ) -> None:
        """Times are on the monotonic clock. `budget_s` may be infinite."""
        self._lab, self._ledger, self._tick = lab, ledger, tick
        self._tracks = {track.tokens: track for track in tracks}  # those not finished
        self._budget_s, self._replayed = budget_s, lab.origin == Origin.REPLAYED
        exit_share = _REPLAY_EXIT_SHARE if self._replayed else _GRACE
        self._end = started_at + budget_s - min(_EXIT_S, exit_share * budget_s)
        # A token count stays on one GPU, so that all of its times compare.
        lanes = len(lab.lanes())
        self._queues = [deque(tracks[lane::lanes]) for lane in range(lanes)]
        self._window = 1 if self._replayed else _WINDOW
        self._planned_choices: set[tuple[Value | None, ...]] = set()
        self._hungry = False  # some compiler has nothing to do

    def run(self) -> None:
        costs, start = self._lab.costs, time.monotonic()
        self._loop(self._search_job, lambda: self._end - self._reserve_s())
        closed = time.monotonic()
        costs.search_s = closed - start
        # A recording answers at once, so its verdicts need no deadline.
        left_s = math.inf if self._replayed else self._end - closed
        self._drain(closed + _DRAIN_SHARE * left_s)
        self._close_searches()
        self._loop(self._required_job, lambda: closed + _REQUIRED_SHARE * left_s)
        self._loop(self._final_job, lambda: closed + left_s + _GRACE * self._budget_s)
        costs.finals_s = time.monotonic() - closed

    def _close_searches(self) -> None:
        """Each token count also tries its neighbours' leaders, as the next run would."""
        tracks = list(self._tracks.values())
        leaders = [track.leader for track in tracks]
        for index, track in enumerate(tracks):
            near = filter(None, leaders[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1])
            track.close_search([c for c in near if self._lab.accepts(track.tokens, c)])

    def _drain(self, deadline: float) -> None:
        """Let the last trials end. One that hangs must not use up the time of the finals."""
        while not all(self._lab.lanes()) and (left_s := deadline - time.monotonic()) > 0:
            for job, result in self._lab.wait(min(left_s, _TICK_S)):
                self._take(job, result)
        self._lab.abandon()

    def _reserve_s(self) -> float:
        timed = (track for track in self._tracks.values() if track.anchor)
        samples_us = (max(track.best_us, _MIN_SAMPLE_US) for track in timed)
        needed_s = _FINAL_SAMPLES * sum(samples_us) / 1e6 / len(self._queues)
        return 0.0 if self._replayed else min(needed_s + 0.5, _FINALS_SHARE * self._budget_s)

    def _loop(self, next_job: Callable[[Track], Job | None], deadline: Callable[[], float]) -> None:
        """Hand out jobs in turn until none is left or the time is up."""
        lab = self._lab
        try:
            while (left_s := deadline() - time.monotonic()) > 0:
                self._dispatch(next_job)
                # The rest happens while the GPUs work.
                compile_s = lab.costs.compile_cpu_s / max(1, lab.costs.kernels_compiled)
                in_time, was_hungry = left_s > compile_s, self._hungry
                self._hungry = lab.build(self._wanted(search=in_time)) and in_time
                if self._hungry and not was_hungry:
                    self._dispatch(next_job)
                self._ledger.commit()
                self._tick()
                if not lab.busy() or (next_job != self._search_job and self._settled()):
                    return
                for track in self._tracks.values():
                    if track.outdated and not self._replayed:
                        self._renew(track, self._window)
                for job, result in lab.wait(min(left_s, _TICK_S)):
                    self._take(job, result)
        finally:
            self._ledger.commit()

    def _settled(self) -> bool:
        """Whether only compilers are busy, and with nothing that is required."""
        return all(self._lab.lanes()) and not any(
            self._lab.readiness(tokens, config) == Readiness.BUILDING
            for tokens, config in self._wanted(search=False)
        )

    def _dispatch(self, next_job: Callable[[Track], Job | None]) -> None:
        for lane, idle in enumerate(self._lab.lanes()):
            queue = self._queues[lane]
            for _ in range(len(queue) if idle else 0):
                track = queue[0]
                queue.rotate(-1)
                if track.tokens in self._tracks and (job := next_job(track)):
                    self._lab.submit(lane, job)
                    break

    def _wanted(self, search: bool) -> Iterator[tuple[int, Config]]:
        """Configs in the order that their kernels should be compiled."""
        tracks = self._tracks.values()
        for lists in ([t.required for t in tracks], [t.proposals for t in tracks if search]):
            for rank in zip_longest(*lists):
                yield from ((t.tokens, c) for t, c in zip(tracks, rank, strict=True) if c)

    def _renew(self, track: Track, window: int) -> None:
        start = time.monotonic()
        track.renew(window, self._ledger.trial_count)
        self._lab.costs.proposing_s += time.monotonic() - start

    def _choices(self, track: Track, config: Config) -> set[tuple[Value | None, ...]]:
        return {(part[0], *map(config.get, part)) for part in track.parts}

    def _plan(self, track: Track, configs: Sequence[Config]) -> Plan:
        for config in configs:
            self._planned_choices |= self._choices(track, config)
        return Plan(track.tokens, configs)

    def _measure(self, track: Track, config: Config) -> Measure:
        if track.anchor is None or (anchor_us := track.latencies_us[track.anchor]) is None:
            return Measure(track.tokens, config)
        return Measure(track.tokens, config, track.anchor, track.best_us / anchor_us)

    def _required_job(self, track: Track) -> Job | None:
        if track.mishaps and (retry := track.mishaps[-1]) and retry not in track.latencies_us:
            return self._measure(track, retry)
        configs = [config for config in track.required if config != track.deferred]
        states = {config: self._lab.readiness(track.tokens, config) for config in configs}
        if unplanned := [config for config in configs if states[config] == Readiness.UNPLANNED]:
            return self._plan(track, unplanned)
        for config in configs:
            if config not in track.latencies_us and states[config] != Readiness.BUILDING:
                return self._measure(track, config)
        return None

    def _search_job(self, track: Track) -> Job | None:
        if job := self._required_job(track):
            return job
        if track.outdated:
            self._renew(track, self._window)
        job = self._proposal_job(track)
        if job is None and not self._replayed and track.room > 0:
            # Deeper proposals, or what the other token counts have compiled since, may be ready.
            news = self._ledger.trial_count - track.renewed_at >= len(self._tracks)
            while job is None and (news or track.outdated or self._can_widen(track)):
                self._renew(track, _WIDE_WINDOW)
                job, news = self._proposal_job(track), False
        return job

    @staticmethod
    def _can_widen(track: Track) -> bool:
        return track.window < min(_WIDE_WINDOW, track.room)

    def _proposal_job(self, track: Track) -> Job | None:
        """Feed the compilers if they are idle, else measure the best proposal that is compiled."""
        novel: list[Config] = []
        familiar: list[Config] = []  # unplanned, but made of choices that were planned elsewhere
        ready = None
        for config in list(track.proposals):
            state = self._lab.readiness(track.tokens, config)
            if state == Readiness.SUSPECT and config not in track.required:
                track.dismiss(config)
                track.outdated = True
            elif state == Readiness.READY and not familiar:
                ready = ready or config
            elif state == Readiness.UNPLANNED:
                if not self._choices(track, config) <= self._planned_choices:
                    novel.append(config)
                elif not ready:
                    familiar.append(config)
            if not self._hungry and (ready or len(familiar) >= _PLAN_BATCH):
                break
        if self._hungry and novel:
            return self._plan(track, novel[:_NOVEL_BATCH])
        if ready and track.room > 0:
            return self._measure(track, ready)
        return self._plan(track, familiar[:_PLAN_BATCH]) if familiar else None

    def _final_job(self, track: Track) -> Job | None:
        untried = track.incumbent is not None and track.incumbent not in track.latencies_us
        if untried or not track.contenders:
            return None
        rounds_left = math.ceil(len(self._tracks) / len(self._queues))
        return Retime(track.tokens, track.contenders, (self._end - time.monotonic()) / rounds_left)

    def _take(self, job: Job, result: Result) -> None:
        track = self._tracks[job.tokens]
        if isinstance(result, Rounds):
            self._ledger.conclude(track, result)
            del self._tracks[job.tokens]
        elif isinstance(result, Fault):
            self._take_fault(track, job, result)
        elif isinstance(job, Measure):
            self._take_timing(track, job, result)

    def _take_timing(self, track: Track, job: Measure, timing: Timing) -> None:
        latency_us, floor_us = timing.latency_us, timing.floor_us
        if floor_us and latency_us < FLOOR_MARGIN * floor_us:
            detail = f"{latency_us:.1f} us is below the floor of {floor_us:.1f} us"
            self._ledger.record_fault(track, job.config, Fault(Status.BELOW_FLOOR, detail))
            return
        if job.anchor and timing.anchor_us and (first_us := track.latencies_us[job.anchor]):
            latency_us *= first_us / timing.anchor_us
        self._ledger.record(track, job.config, latency_us)

    def _take_fault(self, track: Track, job: Job, fault: Fault) -> None:
        tried = job.config if isinstance(job, Measure) else None
        if isinstance(job, Retime) and fault.config is not None:
            self._ledger.record_fault(track, fault.config, fault, final=True)
            track.mishaps.clear()
        elif tried is not None and fault.config == tried:
            self._ledger.record_fault(track, tried, fault)
            track.mishaps.clear()
        elif len(track.mishaps) + 1 >= _MAX_MISHAPS:
            track.last_fault = str(fault)
            del self._tracks[job.tokens]
        else:
            # Nobody is to blame yet: the job gets a second chance, in a fresh worker.
            if tried is not None and tried in track.mishaps:
                self._ledger.record_fault(track, tried, fault)
            track.mishaps.append(tried)
            next(queue for queue in self._queues if track in queue).rotate(1)
