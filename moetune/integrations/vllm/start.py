"""Attaches the plug-in when vLLM creates a worker, which is before it builds the model.

The front end loads plug-ins too. Importing the MoE layers there would slow each start, and could
start CUDA in a process that is about to fork.
"""

from functools import cache, wraps
from typing import Any

from moetune.integrations.engine_hooks import require_hooks
from moetune.integrations.vllm.hooks import KERNEL_HOOKS, TABLE_HOOKS, WORKER_HOOKS
from moetune.targets.vllm.package import PACKAGE


def attach_in_workers(mode: str) -> None:
    require_hooks(PACKAGE, WORKER_HOOKS)
    from vllm.v1.worker.worker_base import WorkerBase

    engines_init = WorkerBase.__init__

    @wraps(engines_init)
    def attach_and_init(*args: Any, **kwargs: Any) -> None:
        _attach(mode)
        engines_init(*args, **kwargs)

    WorkerBase.__init__ = attach_and_init


@cache  # a second engine in this process must not wrap the same functions again
def _attach(mode: str) -> None:
    if mode == "kernels":
        require_hooks(PACKAGE, KERNEL_HOOKS)
        from moetune.integrations.vllm import kernels

        kernels.attach()
    else:
        require_hooks(PACKAGE, TABLE_HOOKS)
        from moetune.integrations.vllm import tables

        tables.attach()
