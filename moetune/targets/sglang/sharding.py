"""How SGLang spreads an expert layer over ranks."""

from typing import TYPE_CHECKING

from moetune.targets.sharding import Sharding

if TYPE_CHECKING:
    from moetune.models.config import Model
    from moetune.models.shard import Deployment

# Each of SGLang's model classes decides whether to fuse, and no field of a config tells. Most fuse
# an expert that `n_shared_experts` counts. These are the model types that differ.
_NEVER_FUSES = (
    "deepseek_v2", "deepseek_v32", "deepseek_v4", "deepseek_ref", "gigachat", "hy_v4", "mistral",
    "nemotron", "step",
)  # fmt: skip
_ALSO_FUSES = ("qwen3_next",)
_FUSES_AT_256_EXPERTS_ONLY = ("deepseek_v3", "kimi_k2", "dots")


class SglangSharding(Sharding):
    def fused_shared_experts(self, model: "Model", deployment: "Deployment") -> int:
        if deployment.ep > 1 or model.shared_experts != 1:
            return 0
        model_type = str(model.fields.get("model_type"))
        if model_type.startswith(_NEVER_FUSES):
            return 0
        if model_type.startswith(_FUSES_AT_256_EXPERTS_ONLY):
            return int(model.experts == 256)
        return int("n_shared_experts" in model.fields or model_type in _ALSO_FUSES)


SHARDING = SglangSharding()
