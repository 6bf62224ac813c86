"""Tune one shape: the entry point for the command, the fleet's worker and Ray."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from moetune.targets import NATIVE
from moetune.tuner.backend import Backend
from moetune.tuner.gpu_backend import GpuBackend, start_zygote
from moetune.tuner.replay_backend import ReplayBackend
from moetune.tuner.report import OnProgress, TuneReport
from moetune.tuner.request import TuneRequest

if TYPE_CHECKING:
    from moetune.db.store import Store

__all__ = ["TuneReport", "TuneRequest", "open_backends", "tune"]


@contextmanager
def open_backends(requests: Sequence[TuneRequest]) -> Iterator[list[Backend]]:
    """A backend for each request; all of them replay, or all measure the same target.

    The target's import begins at once, and every worker ends with the block.
    """
    if requests[0].replay is not None:
        yield [ReplayBackend(request) for request in requests]
    else:
        with closing(start_zygote(requests[0].target or NATIVE)) as zygote:
            yield [GpuBackend(request, zygote) for request in requests]


def tune(request: TuneRequest, store: "Store", progress: OnProgress | None = None) -> TuneReport:
    """Search, verify and store the best config of each token count.

    Token counts that got no result are named in the report's `missing`.
    """
    started_at = time.monotonic()
    with open_backends([request]) as (backend,):
        # Optuna is imported while the workers import torch.
        from moetune.tuner.session import run_session

        return run_session(backend, request, store, started_at, progress)
