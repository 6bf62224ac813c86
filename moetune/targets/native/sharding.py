"""The layer that moetune's own kernels get from a server."""

from dataclasses import replace
from typing import TYPE_CHECKING

from moetune.spec.sizes import cdiv
from moetune.targets.sharding import Sharding
from moetune.weights import BLOCK64_FP8, BLOCK_FP8, MXFP4

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.partial_shape import PartialShape


class NativeSharding(Sharding):
    def padded(self, layer: "PartialShape", model: "Model") -> "PartialShape":
        """The engines split gpt-oss by whole groups of scales, and SGLang pads it further."""
        if layer.ffn is None or layer.dtype != MXFP4.name or not model.is_family("gptoss"):
            return layer
        vllm, sglang = (cdiv(layer.ffn, step) * step for step in (MXFP4.group, 64))
        if vllm == sglang:
            return replace(layer, ffn=vllm)
        return replace(layer, ffn=vllm).noting(
            f"F is {vllm} as vLLM loads it; give --ffn {sglang} for SGLang, which pads it"
        )

    def rank_dtype(self, layer: "PartialShape", model: "Model | None") -> str | None:
        """Where a rank's share ends in the middle of a block, the scales are repeated."""
        ends_mid_block = layer.ffn is not None and layer.ffn % 128 == 64
        return BLOCK64_FP8.name if layer.dtype == BLOCK_FP8.name and ends_mid_block else layer.dtype


SHARDING = NativeSharding()
