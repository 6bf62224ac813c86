"""A tuner that works through a service's queue: lease, tune or re-time, push."""

import contextlib
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from moetune.db.store import Store
from moetune.errors import InputError, MoetuneError
from moetune.fleet import revalidation
from moetune.fleet.push import upload_run
from moetune.fleet.service import RefusedError, Service
from moetune.formats.sweep import read_sweep
from moetune.ops import OPS, find_shape, shape_of
from moetune.spec import ACTIVATIONS, Key, Origin, Toolchain
from moetune.spec.devices import local_device
from moetune.targets import get_target
from moetune.tuner.request import TuneRequest
from moetune.tuner.tune import TuneReport, tune
from moetune.weights import dtypes

MAX_BACKOFF_S = 60.0


class Ability(NamedTuple):
    """What a worker can tune: any layer on a GPU, or only the keys of a recorded sweep."""

    device: str
    targets: Sequence[str]
    gpu: int = 0
    sweep: Path | None = None
    only: Sequence[Key] | None = None
    recorded_under: Toolchain | None = None  # a sweep's

    def toolchains(self) -> dict[str, Toolchain]:
        """By target, what its measurements hold for."""
        return {name: self.recorded_under or get_target(name).toolchain() for name in self.targets}


class _Lease(NamedTuple):
    path: str
    keys: Sequence[Key]
    stale: revalidation.StaleRows | None  # if these keys are to be re-timed, not tuned


def gpu_ability(gpu: int, targets: Sequence[str]) -> Ability:
    # Asked in a child, since a CUDA context here would hold GPU memory for as long as we wait.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return Ability(pool.submit(local_device, gpu).result().name, targets, gpu)
        except AssertionError:  # torch's answer to an index out of range
            raise InputError(f"there is no GPU {gpu} among the visible ones") from None
        except RuntimeError as error:
            raise MoetuneError(f"GPU {gpu} cannot be used: {error}") from None


def replay_ability(path: Path) -> Ability:
    sweep = read_sweep(path)
    keys = [Key.of(sweep.device, sweep.shape, tokens, sweep.target) for tokens in sweep.tokens]
    toolchain = Toolchain(sweep.triton)
    return Ability(sweep.device, [sweep.target], sweep=path, only=keys, recorded_under=toolchain)


@dataclass
class Worker:
    service: Service
    store: Store
    abilities: Sequence[Ability]
    say: Callable[[str], None]
    budget_s: float | None = None  # for each lease
    trials: int | None = None
    lease_s: float = 60.0
    done: list[dict[str, Any]] = field(default_factory=list)  # one record for each lease
    _unpushed: str | None = None  # a run that the service was not there to take

    def work(self, poll_s: float, once: bool) -> None:
        """Until interrupted; or with `once`, until the queue holds nothing for this worker."""
        pause_s = poll_s
        while True:
            try:
                busy, pause_s = self._step(), poll_s
            except MoetuneError as error:
                if once or isinstance(error, RefusedError):
                    raise
                busy, pause_s = False, min(2 * pause_s, max(poll_s, MAX_BACKOFF_S))
                self.say(f"{error}; trying again in {pause_s:g} s")
            if not busy:
                if once:
                    return
                time.sleep(pause_s)

    def _step(self) -> bool:
        if self._unpushed:
            # If it is refused, its misses are leased again, and that lease reports the refusal.
            with contextlib.suppress(RefusedError):
                self._push(self._unpushed)
            self._unpushed = None
        for ability in self.abilities:
            if lease := self._lease(ability):
                self._serve(ability, lease)
                return True
        return False

    def _lease(self, ability: Ability) -> _Lease | None:
        asked = {
            "device": ability.device,
            "worker": f"{socket.gethostname()}:{os.getpid()}",
            "targets": list(ability.targets),
            "ops": list(OPS),
            "variants": {name: op.variants for name, op in OPS.items()},
            "dtypes": dtypes(),
            "activations": ACTIVATIONS,
            "ttl_s": self.lease_s,
            "only": None if ability.only is None else [key._asdict() for key in ability.only],
            "toolchains": {name: asdict(one) for name, one in ability.toolchains().items()},
            "origin": Origin.REPLAYED if ability.sweep else Origin.MEASURED,
        }
        answer = self.service.post("/v1/leases", asked, retry=False)
        try:
            keys = [Key(*(miss[name] for name in Key._fields)) for miss in answer["misses"]]
            stale = None
            if answer.get("revalidate"):
                stale = revalidation.read_stale_rows(answer["revalidate"])
                keys = [row.key for row in stale.entries]
            return _Lease(f"/v1/leases/{answer['id']}", keys, stale) if keys else None
        except (KeyError, TypeError, InputError):
            raise MoetuneError(f"{self.service.url} did not answer with a lease") from None

    def _serve(self, ability: Ability, lease: _Lease) -> None:
        key, tokens = lease.keys[0], tuple(key.tokens for key in lease.keys)
        shape = find_shape(key)
        what = shape.describe() if shape else "a problem that is unknown here"
        doing = "re-timing" if lease.stale else "replaying" if ability.sweep else "tuning"
        self.say(f"{doing} {key.target} on {key.device}: {what}, T={','.join(map(str, tokens))}")
        record: dict[str, Any] = key._asdict() | {"tokens": tokens, "pushed": None, "error": None}
        record["revalidation"] = lease.stale is not None
        with self._holding(lease.path, record):
            if lease.stale:
                self._revalidate(ability, lease.stale, record)
            else:
                self._tune(ability, lease.keys, record)
        self.done.append(record)
        if record["error"]:
            self.say(f"failed: {record['error']}")

    def _tune(self, ability: Ability, keys: Sequence[Key], record: dict[str, Any]) -> None:
        try:
            request = TuneRequest(
                shape_of(keys[0]),
                tuple(key.tokens for key in keys),
                get_target(keys[0].target).name,  # a service's text must never name a module
                self.budget_s,
                self.trials,
                routing=keys[0].routing,
                gpus=(ability.gpu,),
                replay=ability.sweep,
            )
            report = tune(request, self.store)
        except MoetuneError as error:  # one layer that cannot be tuned must not stop the rest
            record["error"] = str(error)
            return
        for warning in report.warnings:
            self.say(f"warning: {warning}")
        record["error"] = _shortfall(keys, report)
        try:
            record["pushed"] = self._push(report.run.id)
        except RefusedError as error:
            record["error"] = str(error)

    def _revalidate(
        self, ability: Ability, stale: revalidation.StaleRows, record: dict[str, Any]
    ) -> None:
        try:
            with revalidation.store_of(stale) as store:
                outcome = revalidation.retime(store, stale, ability.gpu, ability.sweep)
                record["error"] = revalidation.shortfall(outcome)
                for report in outcome.reports:  # one at most, since a lease is one layer
                    record["pushed"] = upload_run(self.service, store, report.run.id)
        except MoetuneError as error:
            record["error"] = str(error)
        else:
            self.say(_describe_push(record["pushed"]) if record["pushed"] else "nothing re-timed")

    def _push(self, run_id: str) -> dict[str, int]:
        try:
            outcomes = upload_run(self.service, self.store, run_id)
        except MoetuneError as error:
            self._unpushed = None if isinstance(error, InputError) else run_id
            raise
        self.say(_describe_push(outcomes))
        return outcomes

    @contextlib.contextmanager
    def _holding(self, lease: str, record: dict[str, Any]) -> Iterator[None]:
        """Keep the lease alive during the block, then release it with the record's error."""
        ended, finished = threading.Event(), False

        def renew() -> None:
            while not ended.wait(self.lease_s / 4):
                # If the lease is lost, the result is still worth finishing and pushing.
                with contextlib.suppress(MoetuneError):
                    self.service.post(f"{lease}/renew", {"ttl_s": self.lease_s}, retry=False)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
            finished = True
        finally:
            ended.set()
            release = {"error": record["error"], "finished": finished}
            with contextlib.suppress(MoetuneError):  # then it expires
                self.service.post(f"{lease}/release", release, retry=False)


def _describe_push(outcomes: dict[str, int]) -> str:
    return "pushed: " + ", ".join(f"{count} {name}" for name, count in outcomes.items())


def _shortfall(keys: Sequence[Key], report: TuneReport) -> str | None:
    """Why some leased key got no result. Left unsaid, it would be leased again at once."""
    tuned = {entry.key.identity for entry in report.entries}
    reasons = [
        f"T={key.tokens}: {report.missing.get(key.tokens, 'the result is for another key')}"
        for key in keys
        if key.identity not in tuned
    ]
    return "; ".join(reasons) or None
