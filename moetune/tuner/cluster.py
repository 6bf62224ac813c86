"""Tuning on a Ray cluster: one task for each layer and GPU type."""

import logging
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moetune.db.store import Store
from moetune.errors import InputError, MoetuneError, NoGpuError
from moetune.spec import Entry, Trial
from moetune.targets import load_target
from moetune.tuner.recorder import holds
from moetune.tuner.replay_backend import ReplayBackend
from moetune.tuner.report import OnProgress, Progress, TuneReport
from moetune.tuner.request import TuneRequest
from moetune.tuner.routing import parse_routing
from moetune.tuner.tune import tune

_TYPE_PREFIX = "accelerator_type:"
_TYPE_SHARE = 0.001  # a node has one unit of its type, however many GPUs
_CONNECT_S, _POLL_S = 5.0, 0.5
_RETRIES = 5  # for lost nodes; a bad config never ends a task, as it runs in a child
_NODE_WAIT_S = 120.0  # for a replacement, when the last node that can run a task is lost


@dataclass(frozen=True)
class Task:
    request: TuneRequest
    resources: Mapping[str, float]
    file: Path | None  # the sweep or recorded routing, which travels with the task
    target: str | None = None  # as `load_target` takes it; a node has not loaded what we have


def _ray() -> Any:
    return import_module("ray")


def _reach(address: str) -> str:
    """The IP address that answers. Ray itself would retry a wrong one for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"a Ray address is HOST:PORT, ray://HOST:PORT or auto, not {address!r}")
    try:
        with socket.create_connection((host, port), _CONNECT_S) as connection:
            return str(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        raise MoetuneError(f"no Ray cluster answers at {address}: {error}") from None


@contextmanager
def join_cluster(address: str) -> Iterator[Mapping[str, float]]:
    """Join a running cluster for the length of the block. Gives its resources."""
    if find_spec("ray") is None:
        raise InputError("--ray needs Ray: install moetune with the ray extra")
    if address != "auto" and ip_address(_reach(address)).is_loopback:
        # Ray reads this on import. Without it, Ray swaps a loopback address for this machine's
        # outward one, which it finds by routing to a public host, and where nobody may listen.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = _ray()
    with redirect_stdout(sys.stderr):  # where Ray announces lost nodes
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has no common type for these
            raise MoetuneError(f"cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield ray.cluster_resources()
        finally:
            ray.shutdown()


def _is_type(accelerator: str, device: str) -> bool:
    """Whether Ray's name of a type, such as H100, has the device's model number."""
    numbers = [set(re.findall(r"[a-z]*\d+[a-z]*", name.lower())) for name in (accelerator, device)]
    return bool(numbers[0]) and numbers[0] <= numbers[1]


def place(
    requests: Sequence[TuneRequest],
    accelerators: Sequence[str],
    cluster: Mapping[str, float],
    target: str | None = None,
) -> list[Task]:
    """Each layer on each GPU type; each sweep on a node of its device's type, or else on any."""
    types = [name.removeprefix(_TYPE_PREFIX) for name in cluster if name.startswith(_TYPE_PREFIX)]
    by_spelling = {name.casefold(): name for name in sorted(types)}
    for name in accelerators:
        if name.casefold() not in by_spelling:
            raise InputError(
                f"the cluster has no {name}; it has {', '.join(types) or 'no GPU type'}"
            )
    chosen = list(
        dict.fromkeys(by_spelling[name.casefold()] for name in accelerators or by_spelling)
    )
    tasks = []
    for request in requests:
        if request.gpus != (0,):
            raise InputError(
                "--gpus chooses among this machine's GPUs; with --ray, use --accelerator"
            )
        if request.shape is not None and request.replay is None:
            if not cluster.get("GPU"):
                raise NoGpuError("the Ray cluster has no GPU")
            path = parse_routing(request.routing, request.shape).path
            needs, file, kinds = {"GPU": 1.0}, Path(path) if path else None, chosen
        else:
            device = ReplayBackend(request).start().device.name
            needs, file = {"CPU": 1.0}, request.replay
            kinds = [name for name in chosen if _is_type(name, device)][:1]
        shares = [{_TYPE_PREFIX + name: _TYPE_SHARE} for name in kinds] or [{}]
        tasks += [Task(request, needs | share, file, target) for share in shares]
    return tasks


def _run_task(task: Task, data: bytes, entries: Sequence[Entry]) -> tuple[TuneReport, list[Trial]]:
    """Runs on a node, with a database of its own: SQLite must not be shared over a network."""
    if task.target is not None:
        load_target(task.target)
    with tempfile.TemporaryDirectory() as folder, Store(str(Path(folder, "task.db"))) as store:
        request = task.request
        if task.file is not None:
            copy = Path(folder, f"input-{task.file.name}")
            copy.write_bytes(data)
            given: dict[str, Any] = {"replay": copy} if request.replay else {"routing": str(copy)}
            request = replace(request, **given)
        store.offer(entries, force=True)
        report = tune(request, store)
        settings = {**report.run.settings, "ray_node": _ray().get_runtime_context().get_node_id()}
        if task.file is not None and not request.replay:
            settings["routing_file"] = str(task.file)
        run = replace(report.run, settings=settings)
        return replace(report, run=run), store.trials(run.id)


def _submit(task: Task, entries: object) -> Any:
    resources = dict(task.resources)
    remote = _ray().remote(
        num_cpus=resources.pop("CPU", 0),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        max_retries=_RETRIES,
        scheduling_strategy="SPREAD",
    )
    return remote(_run_task).remote(task, task.file.read_bytes() if task.file else b"", entries)


def _keep(store: Store, report: TuneReport, trials: Sequence[Trial]) -> TuneReport:
    run = report.run
    store.offer(report.entries, devices=[run.device], runs=[run], trials=trials)
    results = [replace(r, stored=holds(store, r.entry)) for r in report.results]
    return replace(report, results=results)


def run_tasks(tasks: Sequence[Task], store: Store, progress: OnProgress) -> list[TuneReport]:
    """Store each task's run as it ends. A task that fails is raised once the others are stored."""
    ray = _ray()
    entries = ray.put(list(store.table().entries))
    pending = {_submit(task, entries): index for index, task in enumerate(tasks)}
    reports: dict[int, TuneReport] = {}
    errors: list[MoetuneError] = []
    runnable_at, trial_count = time.monotonic(), 0
    while pending:
        for ended in ray.wait(list(pending), timeout=_POLL_S)[0]:
            index = pending.pop(ended)
            try:
                report, trials = ray.get(ended)
            except ray.exceptions.RayError as error:
                errors.append(_own_error(error))
                continue
            reports[index] = _keep(store, report, trials)
            trial_count += sum(result.trials for result in report.results)
        progress(Progress(1 - len(pending) / len(tasks), trial_count, 0))
        offered = ray.cluster_resources().keys()
        if not pending or any(tasks[i].resources.keys() <= offered for i in pending.values()):
            runnable_at = time.monotonic()
        elif time.monotonic() > runnable_at + _NODE_WAIT_S:
            errors.append(MoetuneError(f"no node is left that can run {len(pending)} of the tasks"))
            break
    if errors:
        raise type(errors[0])(f"{errors[0]} ({len(reports)} of {len(tasks)} runs are stored)")
    return [reports[index] for index in sorted(reports)]


def _own_error(error: Exception) -> MoetuneError:
    cause = getattr(error, "cause", error)
    return cause if isinstance(cause, MoetuneError) else MoetuneError(f"a Ray task failed: {cause}")
