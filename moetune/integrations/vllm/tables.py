"""`MOETUNE_PLUGIN=tables`: vLLM's own Triton kernel takes its rows from MOETUNE_SOURCE.

The engine's lookup is told neither the activation, the EP size nor which 16-bit type it is asked
about. So the row is chosen where the experts are called, and handed to the lookup from there.
"""

from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import get_config
from vllm.model_executor.layers.fused_moe.experts import triton_moe

from moetune.integrations.engine_rows import EngineLayer, EngineRows
from moetune.integrations.layer_report import LayerReport
from moetune.integrations.vllm.loaded_model import report_after_loading
from moetune.integrations.vllm.triton_formats import format_of
from moetune.spec import Config
from moetune.targets.engine.formats import group_size
from moetune.targets.vllm.rules import to_row
from moetune.targets.vllm.sharding import SHARDING
from moetune.targets.vllm.target import TARGET

# The second has a kernel of its own, for integers that are scaled in groups.
_CLASSES = triton_moe.TritonExperts, triton_moe.TritonWNA16Experts
_row_of_this_call = ContextVar[Config | None]("row_of_this_call", default=None)


def attach() -> None:
    rows = EngineRows(TARGET.name)
    for kind in _CLASSES:
        _choose_row_at_each_call(rows, kind)
    _answer_lookups()
    report_after_loading(f"rows from {rows.source_name}", partial(_note, rows))


def _choose_row_at_each_call(rows: EngineRows, kind: Any) -> None:
    engines_apply = kind.apply
    layers = WeakKeyDictionary[Any, EngineLayer | str]()

    @wraps(engines_apply)
    def apply(self: Any, output: Tensor, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = layers.get(self) or layers.setdefault(self, _layer_or_reason(rows, self))
        row = None
        if isinstance(layer, EngineLayer) and not get_config():  # which is the user's override
            config = rows.row_for(layer, len(hidden_states))
            row = None if config is None else _engine_row(config, layer)
        token = _row_of_this_call.set(row)
        try:
            return engines_apply(self, output, hidden_states, *args, **kwargs)
        finally:
            _row_of_this_call.reset(token)

    kind.apply = apply


@cache  # every call of every layer asks, and a Shape is slow to build
def _engine_row(config: Config, layer: EngineLayer) -> Config:
    return to_row(config, layer.shape())


def _answer_lookups() -> None:
    engines_row = triton_moe.try_get_optimal_moe_config

    @wraps(engines_row)
    def look_up(*args: Any, **kwargs: Any) -> Any:
        row = _row_of_this_call.get()
        return engines_row(*args, **kwargs) if row is None else dict(row)

    triton_moe.try_get_optimal_moe_config = look_up


def _layer_or_reason(rows: EngineRows, experts: Any) -> EngineLayer | str:
    """The layer whose rows suit this experts object, or why none do."""
    # Other subclasses launch other kernels, or the same one on other weights.
    if type(experts) not in _CLASSES:
        return f"vLLM runs it with {type(experts).__name__}, not with its Triton kernel"
    moe, quantization = experts.moe_config, experts.quant_config
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if moe.is_lora_enabled:
        return "LoRA is on"
    weights, runs_groups = format_of(experts), type(experts) is triton_moe.TritonWNA16Experts
    if weights is None or runs_groups != bool(group_size(weights.name)):
        return f"moetune does not tune its {quantization.weight_quant_dtype} weights"
    layer = EngineLayer(
        moe.num_local_experts,
        moe.experts_per_token,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
        weights.name,
        moe.activation.value,
        moe.ep_size,
    )
    if reason := rows.why_untunable(layer):
        return reason
    if quantization.block_shape != SHARDING.block_shape(layer.shape()):
        return f"moetune does not tune scales in blocks of {quantization.block_shape}"
    return layer


def _note(rows: EngineRows, report: LayerReport, module: Any) -> None:
    method = module.quant_method
    experts = method if method.moe_kernel is None else method.moe_kernel.fused_experts
    # Some classes hand only the batches that their own kernel cannot run to Triton's.
    triton = getattr(experts, "fallback_experts", experts)
    layer = _layer_or_reason(rows, triton)
    if isinstance(layer, str):
        report.left(module.layer_name, layer)
    else:
        part = "" if triton is experts else f", if {type(experts).__name__} falls back to Triton"
        report.took(module.layer_name, layer.shape().describe() + part)
