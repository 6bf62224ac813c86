"""Takes the place of vLLM's repacking of 4-bit weights, for the layers that our kernels run.

The engine still creates and loads the parameters. Most are then as our kernels read them. The
others are reordered in their own memory, so EPLB and reloads find all that the kernels read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, FusedMoEQuantDesc
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import move_parameter, replace_parameter

from moetune.integrations.gate_rows import put_gate_rows_first
from moetune.integrations.vllm.activations import GPT_OSS
from moetune.models.packings import Matrix, awq_codes, compressed_zeros, words_as_bytes
from moetune.weights import WeightFormat
from moetune.weights.four_bit import pack_nibbles


@dataclass(kw_only=True)
class FourBitConfig(FusedMoEQuantConfig):  # type: ignore[misc]
    weights: WeightFormat


def keep_checkpoint_layout(method: Any, weights: WeightFormat) -> None:
    """Change the object and not its class, on whose name the weight loader branches."""
    method.process_weights_after_loading = partial(_build_kernel, method, weights)
    method.get_fused_moe_quant_config = lambda layer: method.moe_quant_config
    method.supports_pre_processed_weights = False  # we would reorder them a second time


def _build_kernel(method: Any, weights: WeightFormat, layer: Any) -> None:
    read = READERS[type(method).__name__]
    up, down = read(_Projection(layer, "w13")), read(_Projection(layer, "w2"))
    if layer.activation.value == GPT_OSS:
        put_gate_rows_first(up.values, up.scale, up.zero, up.bias)

    def described(matrix: Matrix) -> Any:
        return FusedMoEQuantDesc(
            weights.code, None, matrix.scale, matrix.global_scale, matrix.zero, matrix.bias
        )

    method.moe_quant_config = FourBitConfig(
        _a1=FusedMoEQuantDesc(),
        _a2=FusedMoEQuantDesc(),
        _w1=described(up),
        _w2=described(down),
        gemm1_alpha=layer.swiglu_alpha,
        gemm1_beta=layer.swiglu_beta,
        gemm1_clamp_limit=layer.swiglu_limit,
        weights=weights,
    )
    method.moe_kernel = make_moe_kernel(
        method.moe_quant_config, method.moe, method.experts_cls, layer._expert_routing_tables()
    )


@dataclass
class _Projection:
    """The parameters of a layer whose names begin with "w13" or "w2"."""

    layer: Any
    prefix: str

    def __getitem__(self, name: str) -> Tensor:
        parameter: Tensor = getattr(self.layer, f"{self.prefix}_{name}")
        return parameter

    def get(self, name: str) -> Tensor | None:
        return getattr(self.layer, f"{self.prefix}_{name}", None)

    def put(self, name: str, tensor: Tensor) -> Tensor:
        """vLLM keeps it in the parameter's own memory, if it fits."""
        replace_parameter(self.layer, f"{self.prefix}_{name}", tensor)
        return self[name]

    def convert(self, name: str, of_one_expert: Callable[[Tensor], Tensor]) -> Tensor:
        return self.put(name, torch.stack([of_one_expert(one) for one in self[name].data]))

    def use_as_weight(self, name: str) -> Tensor:
        """The engine hands the parameter of this second name to the experts class."""
        move_parameter(self.layer, f"{self.prefix}_{name}", f"{self.prefix}_weight")
        return self[name]


def _mxfp4(stored: _Projection) -> Matrix:
    return Matrix(stored["weight"], stored["weight_scale"], bias=stored.get("bias"))


def _modelopt_nvfp4(stored: _Projection) -> Matrix:
    return Matrix(stored["weight"], stored["weight_scale"], global_scale=stored["weight_scale_2"])


def _compressed_mxfp4(stored: _Projection) -> Matrix:
    return Matrix(stored.use_as_weight("weight_packed"), stored["weight_scale"])


def _compressed_nvfp4(stored: _Projection) -> Matrix:
    factor = stored.put("weight_scale_2", 1 / stored["weight_global_scale"].data)
    return _compressed_mxfp4(stored)._replace(global_scale=factor)


def _compressed_int4(stored: _Projection) -> Matrix:
    stored.put("weight_packed", words_as_bytes(stored["weight_packed"].data))
    zero = None
    if stored.get("weight_zero_point") is not None:
        zero = stored.convert("weight_zero_point", compressed_zeros)
    values = stored.use_as_weight("weight_packed")
    return Matrix(values, stored["weight_scale"], zero, bias=stored.get("bias"))


def _gptq(stored: _Projection) -> Matrix:
    stored.convert("qweight", lambda words: words_as_bytes(words.T))
    # This method creates biases whether or not the checkpoint has them.
    loaded = f"{stored.prefix}_bias" in stored.layer._loaded_expert_biases
    bias = stored["bias"] if loaded else None
    return Matrix(stored.use_as_weight("qweight"), stored.convert("scales", torch.t), bias=bias)


def _awq(stored: _Projection) -> Matrix:
    stored.convert("qweight", lambda words: pack_nibbles(awq_codes(words).T))
    zero = stored.convert("qzeros", lambda words: awq_codes(words).T)
    return Matrix(stored.use_as_weight("qweight"), stored.convert("scales", torch.t), zero)


READERS: dict[str, Callable[[_Projection], Matrix]] = {
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _compressed_mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
}
