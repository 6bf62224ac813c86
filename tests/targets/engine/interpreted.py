"""Runs an engine's real Triton kernels through our binding, in the interpreter, and prints errors.

    python -m tests.targets.engine.interpreted vllm|sglang

It is a process of its own because importing an engine changes the process for good. Only what the
engine has in CUDA C++ is replaced, by plain torch.
"""

import json
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace as Namespace
from unittest.mock import MagicMock

import torch
from torch.nn.functional import silu

from moetune.ops.reference import output_error
from moetune.spec import Shape
from moetune.spec.devices import find_device
from moetune.targets import get_target
from moetune.targets.engine.installed import Package
from moetune.targets.engine.launch import Tile
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workloads
from tests.integrations.sglang.sources import _sort_routes, importable

H100 = find_device("NVIDIA H100 80GB HBM3")
TOKENS = 5
FORMATS = (
    "fp8_tensor", "fp8_channel", "int8_channel", "int8_channel_a16", "int8_g64", "int4_g32",
    "int4_g128",
)  # fmt: skip


def to_fp8(rows, scale=None, use_per_token_if_dynamic=False):
    if scale is None:
        assert use_per_token_if_dynamic
        scale = rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448
    return (rows.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def to_int8(rows):
    scale = rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-10) / 127
    return (rows.float() / scale).round().char(), scale


def gate(rows, out):
    gates, ups = rows.float().chunk(2, -1)
    out.copy_(silu(gates) * ups)


def stand_in_for_vllms_cuda():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()
    # vLLM would find no driver for Triton, and put placeholders in its place.
    import vllm.triton_utils

    vllm.triton_utils.triton = import_module("triton")
    vllm.triton_utils.tl = import_module("triton.language")
    from vllm.model_executor.layers.fused_moe import utils
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    def sort(ids, block_m, experts, expert_map, **_):
        return _sort_routes(ids if expert_map is None else expert_map[ids], block_m, experts)

    kernels = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    kernels.moe_align_block_size = triton_moe.moe_align_block_size = sort
    kernels.get_device_name_as_file_name = lambda: "Test_GPU"
    CpuPlatform.supports_fp8 = lambda *_: True
    kernels.current_platform = MagicMock(wraps=CpuPlatform(), is_cuda=lambda: True)
    utils.ops.scaled_fp8_quant, utils.per_token_quant_int8 = to_fp8, to_int8
    triton_moe.TritonExperts.activation = lambda _, kind, out, rows: gate(rows, out)
    triton_moe.TritonExperts.moe_sum = lambda _, rows, out, *__: out.copy_(rows.sum(1))


def stand_in_for_sglangs_cuda():
    from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config

    kernels.scaled_fp8_quant, kernels.per_token_quant_int8 = to_fp8, to_int8
    kernels.should_enable_swap_ab = lambda rows, columns: rows < 64 <= columns
    fused_moe_triton_config._use_low_smem_fp8_default = lambda: False
    runtime_context.get_parallel = lambda: Namespace(override_permanently=lambda **_: None)
    fused_moe.MoeRunnerConfig = MoeRunnerConfig
    fused_moe.moe_combine_topk = lambda intermediate_cache3, **_: intermediate_cache3.sum(1)
    binding = import_module("moetune.targets.sglang.binding")
    binding._build_cuda_kernels = lambda shape: None


def errors(engine, shape):
    """Of a searched row, of the engine's own choice, and of a kernel that gets wrong scales."""
    target = get_target(engine)
    binding = import_module(target.binding)
    binding.local_device = lambda: H100
    binding.check_shape(shape)
    shape.weights.token_dtype = "float16"  # the interpreter cannot multiply bf16
    work = Workloads(shape, Routing(), 0, replace(H100, l2_bytes=1), torch.device("cpu"))[TOKENS]
    inputs, tile = work.calls[-1], Tile(16, 128, 64, 1, 8, 2).config()
    choices = target.search_space(H100, shape, TOKENS)["tile"]
    config = next(choice for choice in choices if choice | tile == choice)
    wrong = replace(inputs, w_down_scale=inputs.w_down_scale.roll(1, -1))
    calls = {"row": (inputs, config), "own choice": (inputs, None), "wrong scales": (wrong, config)}
    found = {
        name: output_error(binding.bind(shape, *call)(), work.expected)
        for name, call in calls.items()
    }
    return found | {
        "same default": all(
            binding.default_config(shape, tokens) == target.default_config(H100, shape, tokens)
            for tokens in range(1, 600)
        )
    }


def every_format(engine):
    shapes = [Shape(4, 2, 128, 256, name) for name in FORMATS if name in get_target(engine).dtypes]
    shapes += [Shape(4, 2, 128, 256, name).in_variant(2) for name in ("fp8_tensor", "int4_g32")]
    return {f"{shape.dtype} {shape.variant}".strip(): errors(engine, shape) for shape in shapes}


def main(engine):
    Package.require = lambda package: package.oldest
    if engine == "vllm":
        stand_in_for_vllms_cuda()
        return every_format(engine)
    sys.modules["transformers"] = None  # the binding imports it only to spare its workers the time
    with importable():
        stand_in_for_sglangs_cuda()
        return every_format(engine)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
