"""Where vLLM keeps its MoE kernel and its tables."""

from moetune.targets.engine.installed import Package

PACKAGE = Package(
    name="vllm",
    title="vLLM",
    oldest="0.35",
    kernel_file="model_executor/layers/fused_moe/fused_moe.py",
    tables_folder="model_executor/layers/fused_moe/configs",
)
