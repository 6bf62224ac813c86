"""Where SGLang keeps its MoE kernel and its tables."""

from moetune.targets.engine.installed import Package

PACKAGE = Package(
    name="sglang",
    title="SGLang",
    oldest="1.0",
    kernel_file="kernels/ops/moe/fused_moe_triton_kernels.py",
    tables_folder="srt/layers/moe/moe_runner/triton_utils/configs",
)
