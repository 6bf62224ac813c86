"""Fast Mixture-of-Experts kernels, and the autotuning service that configures them."""

from importlib import import_module
from typing import TYPE_CHECKING

from moetune.integrations import import_hook

if TYPE_CHECKING:
    from moetune.runtime.experts import Experts
    from moetune.runtime.ops import (
        fused_experts,
        fused_moe,
        fused_topk,
        grouped_mm,
        permute,
        schedule_tiles,
        silu_and_mul,
        unpermute,
    )
    from moetune.runtime.prepare import configure, explain, warmup
    from moetune.runtime.recording import record_routing

__version__ = "0.1.0"
__all__ = [
    "Experts",
    "configure",
    "explain",
    "fused_experts",
    "fused_moe",
    "fused_topk",
    "grouped_mm",
    "permute",
    "record_routing",
    "schedule_tiles",
    "silu_and_mul",
    "unpermute",
    "warmup",
]
_MODULES = {
    "Experts": "experts",
    "configure": "prepare",
    "explain": "prepare",
    "warmup": "prepare",
    "record_routing": "recording",
}


def __getattr__(name: str) -> object:
    """Load an op, and with it torch and Triton, when it is first asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'moetune' has no attribute {name!r}")
    module = _MODULES.get(name, "ops")
    globals()[name] = getattr(import_module(f"moetune.runtime.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


import_hook.install()
