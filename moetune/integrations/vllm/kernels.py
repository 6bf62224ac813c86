"""`MOETUNE_PLUGIN=kernels`: gives our experts class to each layer that it runs exactly.

vLLM's public hooks reach only some formats, and `register_oot` renames the class on which the
weight loader branches. So the layer's own quantisation method is changed in place, when it has
just been built: before sizes are padded, and before weights are created or repacked.
"""

import dataclasses
from functools import wraps
from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.weight_cache.protocol import WeightCacheKey

from moetune.integrations.layer_report import LayerReport
from moetune.integrations.vllm.experts import MoetuneExperts
from moetune.integrations.vllm.loaded_model import report_after_loading
from moetune.integrations.vllm.support import OWN_LAYER, UnsupportedLayerError, supported_format


def attach() -> None:
    _choose_experts_for_new_layers()
    _keep_cached_weights_apart()
    report_after_loading("moetune's kernels", _note)


def _choose_experts_for_new_layers() -> None:
    engines_choice = RoutedExperts._get_quant_method

    @wraps(engines_choice)
    def get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = engines_choice(self, prefix, quant_config, moe_config)
        try:
            weights = supported_format(self, method)
        except UnsupportedLayerError as reason:
            self.moetune_verdict = str(reason)
            return method
        self.moetune_verdict = weights.name
        method.experts_cls = MoetuneExperts
        # Under the Triton backend's name, the weights stay as the checkpoint has them.
        if weights.scale_block is None:
            method.unquantized_backend = UnquantizedMoeBackend.TRITON
        else:
            method.fp8_backend = Fp8MoeBackend.TRITON
        return method

    RoutedExperts._get_quant_method = get_quant_method


def _keep_cached_weights_apart() -> None:
    """vLLM's weight daemon shares repacked weights with any engine whose fingerprint is equal."""
    engines_key = WeightCacheKey.from_model_config

    @wraps(engines_key)
    def from_model_config(*args: Any, **kwargs: Any) -> Any:
        key = engines_key(*args, **kwargs)
        return dataclasses.replace(key, moe_backend=f"{key.moe_backend}+moetune")

    WeightCacheKey.from_model_config = staticmethod(from_model_config)


def _note(report: LayerReport, layer: Any) -> None:
    verdict = getattr(layer, "moetune_verdict", OWN_LAYER.format(type(layer).__name__))
    if getattr(layer.quant_method, "experts_cls", None) is MoetuneExperts:
        report.took(layer.layer_name, verdict)
    else:
        report.left(layer.layer_name, verdict)
