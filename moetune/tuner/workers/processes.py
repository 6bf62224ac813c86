"""The parent's handles on the zygote and on the workers forked from it."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from moetune.errors import InputError, MoetuneError

_LOG_TAIL_BYTES = 500
_CLOSE_S = 5.0


def only_gpu(index: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables under which the index-th visible GPU is the only one."""
    # ROCm reads either name, and both count within ROCR_VISIBLE_DEVICES.
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if environment.get(name):
            visible = environment[name].split(",")
            if index >= len(visible):
                raise InputError(f"there is no GPU {index}: {name} lists {len(visible)}")
            return dict.fromkeys((name, "CUDA_VISIBLE_DEVICES"), visible[index].strip())
    return {"CUDA_VISIBLE_DEVICES": str(index)}


@dataclass(eq=False)
class Worker:
    pid: int
    connection: Connection
    deadline: float = math.inf  # on the monotonic clock

    def send(self, message: object, seconds: float) -> None:
        """Hand over work that may take this long."""
        self.deadline = time.monotonic() + seconds
        with suppress(ConnectionError):  # a dead worker shows when it is next read
            self.connection.send(message)

    def receive(self) -> Any:
        """The next message, or None. Raises EOFError if it died, TimeoutError if it is late."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except OSError:
            raise EOFError from None
        if time.monotonic() > self.deadline:
            raise TimeoutError
        return None


class Zygote:
    """Starts importing at once, in the background. Close it in the thread that created it."""

    def __init__(self, target_module: str, card_module: str) -> None:
        self._control, theirs = Pipe()
        # Engines log to stdout, and a failed compiler pass prints thousands of lines.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for a GPU must not start CUDA
            "OMP_NUM_THREADS": "1",
        }
        arguments = [str(theirs.fileno()), str(os.getpid()), target_module, card_module]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "moetune.tuner.workers.zygote", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        theirs.close()
        self._ready: tuple[int, bool] | None = None

    def ready(self, seconds: float) -> tuple[int, bool]:
        """Wait for the imports. Gives the number of GPUs, and whether measurers can be forked."""
        if self._ready is None:
            if not self._control.poll(seconds):
                raise MoetuneError(f"importing the target took over {seconds:.0f} s")
            self._ready = self._answer()
        return self._ready

    def _answer(self) -> Any:
        try:
            answer = self._control.recv()
        except (EOFError, OSError):
            raise MoetuneError(f"the workers' parent process died: {self.log_tail()}") from None
        if isinstance(answer, MoetuneError):
            raise answer
        return answer

    def log_tail(self) -> str:
        """The last line that any child printed."""
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
        text = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")
        return text.strip().rpartition("\n")[2] or "it printed nothing"

    def fork(self, role: str, environment: Mapping[str, str]) -> Worker:
        ours, theirs = Pipe()
        with theirs, suppress(ConnectionError):
            self._control.send((role, environment))
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return Worker(self._answer(), ours)

    def end(self, worker: Worker) -> str:
        """End a worker, if it has not ended by itself, and say how it ended."""
        with suppress(ConnectionError):
            self._control.send(("end", worker.pid))
        ending = str(self._answer())
        worker.connection.close()
        return ending

    def close(self) -> None:
        """End the zygote and all of its workers."""
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._ready is None else _CLOSE_S)
        self._process.kill()
        self._process.wait()
        self._log.close()
