"""What `seeded_model` adds inside vLLM's worker, which imports this before it loads the model."""

import sys
import time
from collections import Counter
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from moetune.bench.seeded_weights import seed_parameter
from moetune.spec import settings

_warm_ups_s: list[float] = []


class SeededLoader(DummyModelLoader):  # type: ignore[misc]
    """It runs before a kernel repacks the weights, so every kernel gets the same model."""

    def load_weights(self, model: nn.Module, model_config: object) -> None:
        for name, parameter in model.named_parameters():
            if not seed_parameter(name, parameter):
                initialize_single_dummy_weight(parameter.data, name=name)


class SeededWorker:
    """vLLM mixes this into its worker's class."""

    def moetune_facts(self: Any) -> dict[str, Any]:
        """How many layers each experts class serves, and how long moetune's warm-up took."""
        methods = {id(m): m for m in map(_quant_method, self.get_model().modules())}.values()
        kernels = [m.moe_kernel for m in methods if getattr(m, "moe_kernel", None) is not None]
        classes = [type(kernel.fused_experts) for kernel in kernels]
        return {
            "experts": dict(Counter(f"{kind.__module__}.{kind.__name__}" for kind in classes)),
            "warm_up_s": sum(_warm_ups_s) if _warm_ups_s else None,
            "device": torch.cuda.get_device_name(),
        }


def _quant_method(module: nn.Module) -> Any:
    return getattr(module, "quant_method", None)


def _time_warm_ups() -> None:
    from moetune.runtime.prepare import warm_up_like

    def timed(*args: Any, **options: Any) -> None:
        started = time.perf_counter()
        warm_up_like(*args, **options)
        _warm_ups_s.append(time.perf_counter() - started)

    # The plug-in is loaded first, and may have imported the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("moetune.") and vars(module).get("warm_up_like") is warm_up_like:
            vars(module)["warm_up_like"] = timed


# Under the name "dummy", for which vLLM knows not to look for a checkpoint.
register_model_loader("dummy")(SeededLoader)
if settings.plugin() == "kernels":
    _time_warm_ups()
