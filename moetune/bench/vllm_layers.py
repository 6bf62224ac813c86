"""vLLM's kernels for quantised weights as contenders. Importing this needs vLLM.

Each is run by the engine's own expert layer, which repacks the weights and calls the kernel as it
does in serving. No engine is started.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moetune.bench.contest import Call, UnsupportedError
from moetune.bench.gpt_oss import GptOssInputs
from moetune.bench.quantization_configs import quantization_config
from moetune.ops import LayerInputs
from moetune.spec import Shape
from moetune.targets.vllm.package import PACKAGE
from moetune.weights import NVFP4

with PACKAGE.importing():
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import fused_moe as moe
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker import workspace

_NAME = "model.layers.0.mlp.experts"
_MOST_TOKENS = 16384  # the engine's default. It sizes nothing that these kernels use


class EngineLayer:
    """One copy of a layer's weights, as the kernel that `--moe-backend` names takes them."""

    def __init__(self, backend: str, shape: Shape, inputs: LayerInputs) -> None:
        if shape.ep_size > 1:
            raise UnsupportedError("it is set up for one rank")
        hidden = inputs.hidden
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(hidden.device)
        with _as_in_engine(), set_default_torch_dtype(hidden.dtype):
            with hidden.device:
                self._layer = _empty_layer(backend, shape, inputs)
            _load(self._layer, shape, inputs)
            self._layer.quant_method.process_weights_after_loading(self._layer)

    @property
    def kernel(self) -> str:
        """The name of the class that vLLM chose."""
        return type(self._layer.quant_method.moe_kernel.fused_experts).__name__

    def bind(self, inputs: LayerInputs) -> Call:
        held: list[Tensor] = []

        def call() -> Tensor:
            with _as_in_engine():
                out: Tensor = self._forward(inputs)
            # When another peer needs a larger workspace, vLLM frees the one that our graph uses.
            held[:] = workspace.current_workspace_manager().get_simultaneous(((1,), torch.uint8))
            return out

        return call

    def _forward(self, x: LayerInputs) -> Any:
        layer, weights, ids = self._layer, x.topk_weights, x.topk_ids
        if isinstance(x, GptOssInputs):
            if layer.quant_method.is_monolithic:  # the kernel has its own router
                return layer.forward_monolithic(x.hidden, x.logits)
            weights, ids, _ = fused_topk(x.hidden, x.logits, layer.top_k, True)
        return layer.forward_modular(x.hidden, weights, ids)


@cache
def _engine_config() -> Any:
    return VllmConfig(compilation_config=CompilationConfig(mode=0))


@contextmanager
def _as_in_engine() -> Iterator[None]:
    with set_current_vllm_config(_engine_config()), set_forward_context(None, _engine_config()):
        yield


def _empty_layer(backend: str, shape: Shape, inputs: LayerInputs) -> Any:
    gpt_oss, dtype = isinstance(inputs, GptOssInputs), inputs.hidden.dtype
    ranks = moe.FusedMoEParallelConfig.make_no_parallel()
    config = moe.FusedMoEConfig(
        num_experts=shape.experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.ffn,
        num_local_experts=shape.experts,
        num_logical_experts=shape.experts,
        activation=moe.MoEActivation("swigluoai" if gpt_oss else shape.activation),
        device=inputs.hidden.device,
        routing_method=moe.RoutingMethodType.RenormalizeNaive,
        moe_parallel_config=ranks,
        in_dtype=dtype,
        moe_backend=backend,
        max_num_tokens=_MOST_TOKENS,
        has_bias=gpt_oss,
    )
    places = ExpertMapManager(
        _MOST_TOKENS, shape.top_k, shape.experts, 0, None, ranks, "linear", False
    )
    up_name = "up_proj" if shape.gated else None
    layer = moe.RoutedExperts(
        _NAME, dtype, config, _quantization(shape, gpt_oss), places, ckpt_up_proj_name=up_name
    )
    padded = config.hidden_dim, config.intermediate_size_per_partition
    if padded != (shape.hidden, shape.ffn):
        raise UnsupportedError("vLLM pads the layer to H={} F={}".format(*padded))
    return layer


def _quantization(shape: Shape, gpt_oss: bool) -> Any:
    fields = quantization_config(shape.weights)
    kind = get_quantization_config("gpt_oss_mxfp4" if gpt_oss else fields["quant_method"])
    return kind.from_config(fields)


def _load(layer: Any, shape: Shape, x: LayerInputs) -> None:
    """Fill the parameters as the checkpoint would."""
    assert x.w_up_scale is not None and x.w_down_scale is not None
    up = {"weight": x.w_up, "weight_scale": x.w_up_scale}
    down = {"weight": x.w_down, "weight_scale": x.w_down_scale}
    if isinstance(x, GptOssInputs):
        up = {name: _alternating(rows) for name, rows in (up | {"bias": x.up_bias}).items()}
        down["bias"] = x.down_bias
    for prefix, tensors in (("w13", up), ("w2", down)):
        for name, tensor in tensors.items():
            packed = getattr(layer, f"{prefix}_{name}_packed", None)
            parameter = (getattr(layer, f"{prefix}_{name}") if packed is None else packed).data
            if tensor.dtype == torch.uint8:
                parameter = parameter.view(torch.uint8)
            # vLLM's FP8 scales have one more dimension: of size 1, or for the gate and up halves.
            parameter.copy_(tensor if tensor.ndim == parameter.ndim else tensor[..., None])
        if shape.weights is NVFP4:
            for name in ("weight", "input"):
                getattr(layer, f"{prefix}_{name}_global_scale").data.fill_(1)


def _alternating(rows: Tensor) -> Tensor:
    """A gate row, then its up row, and so on."""
    halves: Tensor = rows.unflatten(1, (2, -1))
    return halves.transpose(1, 2).flatten(1, 2)
