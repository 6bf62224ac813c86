"""How SGLang spreads an expert layer over ranks."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from moetune.spec import FP8_BLOCK, Shape
from moetune.targets.engine.sharding import SMALLEST_BLOCK, EngineSharding
from moetune.targets.engine.table_name import block_fp8_word
from moetune.targets.sglang.fusion import fuses
from moetune.targets.sharding import divide
from moetune.weights import BLOCK_FP8

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.deployment import Deployment, Split
    from moetune.models.partial_shape import PartialShape


class SglangSharding(EngineSharding):
    def split(self, deployment: "Deployment") -> "Split":
        """`--dp` makes whole replicas, or with DP attention divides the `--tp` ranks' attention."""
        return super().split(replace(deployment, dp=1))

    def rank_experts(self, experts: int, split: "Split") -> dict[int, int]:
        return {divide(experts, split.ep, "the expert count"): split.ep * split.tp}

    def rank_dtype(self, layer: "PartialShape", model: "Model | None") -> str | None:
        dtype = super().rank_dtype(layer, model)
        is_cut = dtype == BLOCK_FP8.name and (layer.ffn or 0) % FP8_BLOCK and not layer.ep_size
        # This class alone keeps whole blocks, and lets the last one overhang.
        if is_cut and model and model.quant_method == "fp8" and model.is_family("bailingmoev3"):
            return block_fp8_word(FP8_BLOCK)
        return dtype

    def fused_shared_experts(self, model: "Model", deployment: "Deployment") -> int:
        return int(fuses(model, self.split(deployment).ep))

    def notes(self, model: "Model", deployment: "Deployment", fused: int) -> list[str]:
        notes = super().notes(model, deployment, fused)
        if model.shared_experts and not fused and deployment.fuse_shared is None:
            notes.append(
                "SGLang is taken not to fuse the shared expert; give"
                " --enforce-shared-experts-fusion if the server does"
            )
        if deployment.dp > 1:
            notes.append("in SGLang --dp does not split the experts")
        return notes

    def scale_block(self, shape: Shape) -> tuple[int, int] | None:
        """SGLang splits a block only along F: the up weights' rows, and the down ones' columns."""
        block = shape.weights.scale_block
        if block is None or shape.hidden % block[1]:
            return block
        rows = math.gcd(block[0], shape.ffn)
        return (rows, block[1]) if rows >= SMALLEST_BLOCK else block

    def loads_scales(self, model: "Model", shape: Shape) -> bool:
        block = shape.weights.scale_block
        # It splits only the blocks of a checkpoint that has whole ones.
        return super().loads_scales(model, shape) and not (block and model.ffn % block[0])


SHARDING = SglangSharding()
