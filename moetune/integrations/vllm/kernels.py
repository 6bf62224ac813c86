"""`MOETUNE_PLUGIN=kernels`: gives our experts class to each layer that it runs exactly.

vLLM's public hooks reach only some formats, and `register_oot` renames the class on which the
weight loader branches. So the layer's own quantisation method is changed in place, when it has
just been built: before sizes are padded, and before weights are created or repacked.
"""

import dataclasses
from functools import wraps
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.weight_cache.protocol import WeightCacheKey

from moetune.integrations.layer_report import LayerReport
from moetune.integrations.vllm import routing
from moetune.integrations.vllm.experts import MoetuneExperts
from moetune.integrations.vllm.four_bit import keep_checkpoint_layout
from moetune.integrations.vllm.loaded_model import report_after_loading
from moetune.integrations.vllm.methods import known_method
from moetune.integrations.vllm.refusal import UnsupportedLayerError
from moetune.integrations.vllm.support import OWN_LAYER, supported_format
from moetune.weights import WeightFormat


def attach() -> None:
    _choose_experts_for_new_layers()
    routing.attach()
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
        # Some 4-bit checkpoints ask for quantised activations, so the log says what they get.
        self.moetune_verdict = weights.name + (", 16-bit activations" if weights.code else "")
        _take(method, weights)
        return method

    RoutedExperts._get_quant_method = get_quant_method


def _take(method: Any, weights: WeightFormat) -> None:
    method.experts_cls = MoetuneExperts
    known = known_method(method)
    backends = type(getattr(method, known.backend_field))
    setattr(method, known.backend_field, backends[known.plain_backend])
    # Under the Triton backend's name, 16-bit and FP8 weights stay as the checkpoint has them.
    if weights.code:
        keep_checkpoint_layout(method, weights)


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
