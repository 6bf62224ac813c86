"""A real vLLM engine on a model's config alone, with weights that are the same at every start."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moetune.bench.quantization_configs import quantization_config
from moetune.errors import InputError
from moetune.weights import NVFP4, weight_format

QWEN3_30B_A3B: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

GPT_OSS_20B: dict[str, Any] = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "tie_word_embeddings": False,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "head_dim": 64,
    "attention_bias": True,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
}
GPT_OSS_120B = GPT_OSS_20B | {
    "num_hidden_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "num_local_experts": 128,
}
# The models whose sizes `--model` knows without a file or the hub.
BUILT_IN_MODELS = {"gpt-oss-20b": GPT_OSS_20B, "gpt-oss-120b": GPT_OSS_120B}

ENGINE_OPTIONS: dict[str, Any] = {
    "load_format": "dummy",
    "worker_extension_cls": "moetune.bench.seeded_worker.SeededWorker",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,  # or a repeated prompt would not be computed again
    "max_model_len": 4096,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,  # as for `vllm serve`
    # A cache of fixed size is the same in each engine, and leaves room for a second one. The
    # utilisation is then only the share of the GPU that must be free at the start.
    "kv_cache_memory_bytes": 4 * 2**30,
    "gpu_memory_utilization": 0.05,
}


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of a config. In a multimodal one, that is nested."""
    part: dict[str, Any] = config.get("text_config") or config
    for name in ("num_hidden_layers", "vocab_size"):
        if not isinstance(part.get(name), int):
            raise InputError(f"the model's config has no whole number {name}")
    return part


def model_config(
    base: Mapping[str, Any] = QWEN3_30B_A3B, dtype: str | None = None, layers: int | None = None
) -> dict[str, Any]:
    """`base`, cut to its first `layers`, with its experts in the weight format `dtype`."""
    config = copy.deepcopy(dict(base))
    text = text_part(config)
    if layers is not None:
        if not 1 <= layers <= text["num_hidden_layers"]:
            raise InputError(f"layers must be from 1 to {text['num_hidden_layers']}, not {layers}")
        text["num_hidden_layers"] = layers
        if text.get("layer_types"):
            text["layer_types"] = text["layer_types"][:layers]
    if dtype is not None:
        weights = weight_format(dtype)
        if weights is NVFP4:
            raise InputError(f"a seeded model cannot be made in {dtype}")
        for part in (config, text):
            part.pop("quantization_config", None)
            part["torch_dtype"] = part["dtype"] = weights.token_dtype
        if weights.scaled:
            config["quantization_config"] = quantization_config(weights, text["num_hidden_layers"])
    return config


def start_engine(config: Mapping[str, Any], folder: Path, **options: Any) -> Any:
    """A `vllm.LLM`, with its worker process. `folder` gets the config, and must outlive it.

    `options` are vLLM's. `collective_rpc("moetune_facts")` tells which experts class runs.
    """
    from vllm import LLM

    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    return LLM(str(folder), **ENGINE_OPTIONS | options)
