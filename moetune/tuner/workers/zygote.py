"""The process that imports torch and the target once, and forks every worker from itself.

It never starts CUDA, so a worker that replaces a broken one pays for CUDA's start alone.
Usage: python -m moetune.tuner.workers.zygote FD PARENT_PID TARGET_MODULE CARD_MODULE [measure]
"""

import ctypes
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from moetune.errors import InputError, MoetuneError, NoGpuError

_PR_SET_PDEATHSIG = 1


def _die_with(parent_pid: int) -> None:
    """Have the kernel end this process with its parent, even one that ends by kill -9."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def _fork(work: Callable[[], object]) -> int:
    parent_pid = os.getpid()
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)  # so that ending a worker also ends its assembler
        return pid
    try:
        _die_with(parent_pid)
        work()
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _end(pid: int) -> str:
    """End a worker, wait until its GPU memory is free, and say how it ended."""
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"


def _load(target_module: str, card_module: str) -> tuple[Any, Any]:
    """The target and the Card class. Triton's one-off costs are paid while torch is imported."""
    try:
        triton_api = import_module("moetune.kernels.triton_api")
        builder = _fork(triton_api.build_driver_stub)
        hasher = threading.Thread(target=triton_api.hash_installation)
        hasher.start()
        card_type = import_module(card_module).Card
        import_module("moetune.tuner.workers.measurer")
    except ModuleNotFoundError as error:
        raise NoGpuError(
            f"tuning needs a GPU and {error.name}: install moetune with the gpu extra, "
            "or try --replay SWEEP"
        ) from None
    hasher.join()
    target = import_module(target_module)
    os.waitpid(builder, 0)
    return target, card_type


def _measure(fd: int, target: Any, card_type: Any) -> None:
    import_module("moetune.tuner.workers.measurer").serve(Connection(fd), target, card_type)


def _restart_as_measurer(fd: int, modules: list[str]) -> NoReturn:
    os.set_inheritable(fd, True)
    command = ["-P", "-m", __spec__.name, str(fd), str(os.getppid()), *modules, "measure"]
    os.execv(sys.executable, [sys.executable, *command])


def _serve(control: Connection, modules: list[str]) -> None:
    try:
        target, card_type = _load(*modules)
    except MoetuneError as error:
        control.send(error)
        return
    except ImportError as error:
        control.send(InputError(f"the target cannot be imported: {error}"))
        return
    count, forkable = card_type.count(), not card_type.started()
    compiler = import_module("moetune.tuner.workers.compiler")
    gc.freeze()  # or each worker's first collection would copy the whole heap
    control.send((count, forkable))

    def work(role: str, fd: int, environment: dict[str, str]) -> None:
        control.close()
        os.environ.update(environment)
        if role == "compile":
            compiler.serve(Connection(fd))
        elif forkable:
            _measure(fd, target, card_type)
        else:
            _restart_as_measurer(fd, modules)

    workers: set[int] = set()
    with suppress(EOFError, ConnectionError):
        while True:
            command, argument = control.recv()
            if command == "end":
                workers.remove(argument)
                control.send(_end(argument))
            else:
                fd = recv_handle(control)
                pid = _fork(partial(work, command, fd, argument))
                os.close(fd)
                workers.add(pid)
                control.send(pid)
    for pid in workers:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    for pid in workers:
        _end(pid)


if __name__ == "__main__":
    _die_with(int(sys.argv[2]))
    if sys.argv[5:]:
        _measure(int(sys.argv[1]), *_load(*sys.argv[3:5]))
    else:
        _serve(Connection(int(sys.argv[1])), sys.argv[3:5])
    os._exit(0)  # unloading torch would take a second
