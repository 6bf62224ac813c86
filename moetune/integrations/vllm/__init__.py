"""moetune inside vLLM, which finds `register` through its `vllm.general_plugins` entry points."""

import os
from functools import cache


@cache  # a second call must not wrap the engine's functions twice
def register() -> None:
    """Attach what MOETUNE_PLUGIN asks for. vLLM calls this in each process, before CUDA starts."""
    # Asked directly, so that a vLLM which merely has moetune installed loads none of it.
    if "MOETUNE_PLUGIN" not in os.environ:
        return
    from moetune.spec import settings

    mode = settings.plugin()
    if mode is None:
        return
    from moetune.integrations.engine_hooks import require_hooks
    from moetune.integrations.vllm.hooks import KERNEL_HOOKS, TABLE_HOOKS
    from moetune.targets.vllm.package import PACKAGE

    if mode == "kernels":
        require_hooks(PACKAGE, KERNEL_HOOKS)
        from moetune.integrations.vllm import kernels

        kernels.attach()
    else:
        require_hooks(PACKAGE, TABLE_HOOKS)
        from moetune.integrations.vllm import tables

        tables.attach()
