"""Whether SGLang runs a model's shared expert as one more routed expert, on an NVIDIA GPU.

Each model class decides for itself, and no field of a config tells. A class that says nothing does
not fuse.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moetune.models.config import Model

_FUSES_UNDER_EP_TOO = "bailingmoev3|bailinghybrid|qwen3next"
_FUSES = "glm4moe|glm4vmoe|glm5next|minicpm5|minimaxm3"
_FUSES_AT_256_EXPERTS = r"deepseekv3(?!2)|kimik2|glmmoedsa|dots3|dotsnote|dotsvlm"
# Needed only for a config that names no class.
_KNOWN_NOT_TO_FUSE = "deepseek|dots|gigachat|hyv|kimi|mistral|nemotron|step"


def fuses(model: "Model", ep_size: int) -> bool:
    if model.shared_experts != 1 or _is_stored_otherwise(model):
        return False
    if model.is_family(_FUSES_UNDER_EP_TOO):
        return True
    if ep_size > 1:
        return False
    if model.is_family(_FUSES_AT_256_EXPERTS):
        is_quark = model.quant_method == "quark" and model.experts == 384
        return (model.experts == 256 or is_quark) and "4-bit" not in model.quantization
    if model.is_family(_FUSES):
        return True
    # Most classes that read this field descend from DeepSeek's or GLM's.
    is_unknown = not (model.fields.get("architectures") or model.is_family(_KNOWN_NOT_TO_FUSE))
    return is_unknown and "n_shared_experts" in model.fields


def _is_stored_otherwise(model: "Model") -> bool:
    """One tensor cannot hold a shared expert and routed ones of another format."""
    if model.quant_method == "w4afp8":
        return True
    # A `shared_expert_gate` scales the expert's output, and is never quantised.
    return model.quant_method == "compressed-tensors" and any(
        "shared_expert" in name and "shared_expert_gate" not in name
        for name in model.unquantized_layers
    )
