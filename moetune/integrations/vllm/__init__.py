"""moetune inside vLLM, which finds `register` through its `vllm.general_plugins` entry points."""

import os


def register() -> None:
    """Arrange for what MOETUNE_PLUGIN asks. vLLM calls this once in each of its processes."""
    # Asked directly, so that a vLLM which merely has moetune installed loads none of it.
    if "MOETUNE_PLUGIN" not in os.environ:
        return
    from moetune.spec import settings

    if mode := settings.plugin():
        from moetune.integrations.vllm.start import attach_in_workers

        attach_in_workers(mode)
