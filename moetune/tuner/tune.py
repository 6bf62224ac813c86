"""Tune one shape: the entry point for the command, the fleet's worker and Ray."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from moetune.tuner.lab import Lab
from moetune.tuner.live import LiveLab, start_zygote
from moetune.tuner.replay import ReplayLab
from moetune.tuner.report import OnProgress, TuneReport
from moetune.tuner.request import TuneRequest

if TYPE_CHECKING:
    from moetune.db.store import Store

__all__ = ["TuneReport", "TuneRequest", "open_labs", "tune"]


@contextmanager
def open_labs(requests: Sequence[TuneRequest]) -> Iterator[list[Lab]]:
    """A lab for each request; all of them replay, or all measure the same target.

    The target's import begins at once, and every worker ends with the block.
    """
    if requests[0].replay is not None:
        yield [ReplayLab(request) for request in requests]
    else:
        with closing(start_zygote(requests[0].target or "native")) as zygote:
            yield [LiveLab(request, zygote) for request in requests]


def tune(request: TuneRequest, store: "Store", progress: OnProgress | None = None) -> TuneReport:
    """Search, verify and store the best config of each token count.

    Token counts that got no result are named in the report's `missing`.
    """
    started_at = time.monotonic()
    with open_labs([request]) as (lab,):
        # Optuna is imported while the workers import torch.
        from moetune.tuner.session import run_session

        return run_session(lab, request, store, started_at, progress)
