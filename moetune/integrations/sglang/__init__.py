"""moetune inside SGLang. `register` is the entry point of the group `sglang.srt.plugins`."""

import logging

from moetune.errors import MoetuneError
from moetune.spec import settings


def register() -> None:
    """Called in each of SGLang's processes. Without MOETUNE_PLUGIN it imports nothing more."""
    try:
        if mode := settings.plugin():
            from moetune.integrations.sglang.hooks import attach

            attach(mode)
    except MoetuneError as error:
        # SGLang goes on after a plug-in's exception too, but buries the cause under a traceback.
        logging.getLogger("sglang.moetune").error("moetune is not in use: %s", error)
