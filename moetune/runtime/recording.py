"""Records the routing that the layers really get, as files that `--routing` reads."""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels.record import RouteRing
from moetune.kernels.schedule import Routes
from moetune.runtime.sources import log
from moetune.spec import settings

KEPT_TOKENS = 16384  # of each layer
_SAVE_EVERY_S = 10.0

# A graph that was captured during a recording goes on writing to its ring, so none is ever freed.
_all_rings: list[RouteRing] = []


class Recorder:
    """A file for each layer, since mixing layers would even out the skew of each."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot record routing in {folder}: {error.strerror}") from None
        self._folder = folder
        self._rings: dict[tuple[int, int], RouteRing] = {}  # in the order of their first calls

    def record(
        self, hidden: Tensor, w_down: Tensor, ids: Tensor, expert_map: Tensor | None
    ) -> None:
        if ids.numel() == 0:
            return
        layer = w_down.data_ptr(), ids.shape[1]
        if layer not in self._rings:
            if ids.is_cuda and torch.cuda.is_current_stream_capturing():
                return  # pinning memory would end the capture
            self._rings[layer] = RouteRing(KEPT_TOKENS, ids.shape[1], ids.is_cuda)
            _all_rings.append(self._rings[layer])
        self._rings[layer].append(Routes.checked(hidden, ids, len(w_down), expert_map))

    def save(self) -> None:
        for index, ring in enumerate(list(self._rings.values())):
            path = self._folder / f"layer{index:03}-pid{os.getpid()}.npy"
            draft = path.with_suffix(".tmp")
            with draft.open("wb") as file:
                np.save(file, ring.latest().numpy())
            draft.replace(path)


@contextmanager
def record_routing(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep each expert layer's latest ids, and save them in `folder` at the end of the block."""
    global recorder
    before, own = recorder, Recorder(Path(folder).expanduser())
    recorder = own
    try:
        yield
    finally:
        recorder = before
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        own.save()


def _save_or_warn(own: Recorder) -> None:
    try:
        own.save()
    except OSError as error:
        log.warning("moetune: the recorded routing cannot be saved: %s", error)


def _keep_saving(own: Recorder) -> None:
    while True:
        time.sleep(_SAVE_EVERY_S)
        _save_or_warn(own)


def _from_environment() -> Recorder | None:
    """An engine's workers are often killed, so their files are written as they go."""
    if (folder := settings.routing_folder()) is None:
        return None
    own = Recorder(folder)

    def start_saving() -> None:
        threading.Thread(target=_keep_saving, args=(own,), daemon=True).start()

    start_saving()
    os.register_at_fork(after_in_child=start_saving)
    atexit.register(_save_or_warn, own)
    return own


recorder = _from_environment()
