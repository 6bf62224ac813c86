"""Writes the plug-in's log line once vLLM has loaded a model."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import utils as loading

from moetune.integrations.layer_report import LayerReport


def report_after_loading(service: str, note: Callable[[LayerReport, Any], None]) -> None:
    """Have `note` add each MoE layer of a loaded model to the report, whatever its format."""
    report = LayerReport("vllm", service)
    finalize = loading.finalize_model_weights

    @wraps(finalize)
    def finalize_and_report(model: Any, target_device: Any = None) -> None:
        finalize(model, target_device)
        if get_tensor_model_parallel_rank() == 0:  # the other ranks hold the same layers
            for module in model.modules():
                if isinstance(module, RoutedExperts):
                    note(report, module)
            report.write()

    loading.finalize_model_weights = finalize_and_report
