"""The installed SGLang's Triton kernel.

Importing SGLang's layers starts CUDA, so each worker does it for itself on first use. This module
imports only the libraries beneath them, which are most of the cost.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from moetune.errors import InputError, MoetuneError
from moetune.kernels.triton_api import share_across_token_counts
from moetune.ops import LayerInputs
from moetune.spec import Config, Shape
from moetune.spec.devices import local_device
from moetune.targets.engine import formats
from moetune.targets.engine.fp8_scales import split_scales
from moetune.targets.engine.row_scales import scale_arguments
from moetune.targets.sglang import rules
from moetune.targets.sglang.package import PACKAGE
from moetune.targets.sglang.sharding import SHARDING

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "silu_no_mul", "gelu_no_mul", "relu2_no_mul")
_VECTOR = 16  # elements in one load of the gated activations
_SORTED_IN_ONE_BLOCK = 256  # a number of assignments for which SGLang picks its one-block sort
_LIBRARIES = (
    "torch._inductor.compile_fx",
    "transformers.image_processing_utils",
    "transformers.generation.utils",
    "transformers.processing_utils",
    "tvm_ffi",
)

# Without this, the libraries' calls of torch.cuda.is_available() would start the driver.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
with PACKAGE.importing():
    import_module("sglang")  # first, as it moves the others' cache folders
    for _library in _LIBRARIES:
        with suppress(ImportError):  # only a head start: SGLang will say what it misses
            import_module(_library)


@cache
def _moe() -> Any:
    """SGLang's Triton MoE package, in a process that is set up as a server's only rank."""
    with PACKAGE.importing():
        from sglang.kernels.ops.moe.fused_moe_triton_kernels import (
            fused_moe_kernel,
            fused_moe_kernel_gptq_awq,
        )
        from sglang.srt import runtime_context, server_args
        from sglang.srt.layers.moe.moe_runner import triton_utils

        # SGLang resolves no model under this name.
        runtime_context.publish(server_args.ServerArgs(model_path="dummy"), role="scheduler")
        # Serving writes the output over the input. Asking for a new tensor instead makes SGLang
        # read this group, which it needs only for symmetric memory.
        runtime_context.get_parallel().override_permanently(tp_group=None)
    share_across_token_counts(fused_moe_kernel)
    share_across_token_counts(fused_moe_kernel_gptq_awq)
    return triton_utils


def check_shape(shape: Shape) -> None:
    if shape.activation not in _ACTIVATIONS:
        raise InputError(f"SGLang's Triton kernel has no {shape.activation} activation")
    if shape.gated and shape.ffn % _VECTOR:
        raise InputError(f"SGLang needs F to be a multiple of {_VECTOR}, not {shape.ffn}")
    rows, columns = SHARDING.fp8_block(shape) or (1, 1)
    if shape.hidden % columns or shape.ffn % rows:
        raise InputError(
            f"SGLang cannot split H={shape.hidden} and F={shape.ffn} into blocks of FP8 scales"
        )
    _build_cuda_kernels(shape)


def default_config(shape: Shape, tokens: int) -> Config:
    packed = shape.weights.per_element
    up, (down, _) = _moe().try_get_optimal_moe_config(
        (shape.experts, shape.up_width, shape.hidden // packed),
        (shape.experts, shape.hidden, shape.ffn // packed),
        shape.top_k,
        formats.scheme(shape),
        tokens,
        block_shape=SHARDING.block_shape(shape),
        per_channel_quant=formats.scales_each_token(shape),
        return_down_config=True,
    )
    return rules.from_rows(up, down, local_device())


def bind(shape: Shape, inputs: LayerInputs, config: Config | None) -> Callable[[], Tensor]:
    """With no config, SGLang's own loader chooses one at each call."""
    moe, quantization, ids = _moe(), _quantization(shape, inputs), inputs.local_ids()
    _build_cuda_kernels(shape)
    # The down row is always given: without one, USE_TMA would apply to the up GEMM alone, while
    # a table's applies to both.
    rows = (None, None) if config is None else rules.to_rows(config)
    layer = moe.fused_moe.MoeRunnerConfig(
        # Where these two differ, as on an expert-parallel rank, SGLang skips the id -1.
        num_experts=shape.experts * shape.ep_size,
        num_local_experts=shape.experts,
        activation=shape.activation.removesuffix("_no_mul"),
        is_gated=shape.gated,
        inplace=False,
    )

    def call() -> Tensor:
        with moe.override_config(*rows):
            output: Tensor = moe.fused_experts(
                inputs.hidden,
                inputs.w_up,
                inputs.w_down,
                (inputs.topk_weights, ids, None),
                layer,
                **quantization,
            )
        return output

    return call


def _quantization(shape: Shape, inputs: LayerInputs) -> dict[str, Any]:
    if inputs.w_up_scale is None or inputs.w_down_scale is None:
        return {}
    stored, up = shape.weights.scale_block, SHARDING.fp8_block(shape)
    if not (stored and up):
        return {
            f"use_{formats.scheme(shape)}": True,
            "per_channel_quant": formats.scales_each_token(shape),
            "block_shape": SHARDING.block_shape(shape),
            **scale_arguments(shape, inputs),
        }
    down = up[1], up[0]
    return {
        "use_fp8_w8a8": True,
        "w1_scale": split_scales(inputs.w_up_scale, inputs.w_up, stored, up),
        "w2_scale": split_scales(inputs.w_down_scale, inputs.w_down, stored, down),
        "block_shape": list(up),
        "w2_block_shape": None if up == stored else list(down),
    }


@cache
def _build_cuda_kernels(shape: Shape) -> None:
    """Launch each CUDA C++ kernel around the GEMMs once, all at the same time.

    SGLang builds them with nvcc on first use. In the middle of a search that would look like a
    hang, and be blamed on whichever config first needed one.
    """
    moe, dtype = _moe(), getattr(torch, shape.weights.token_dtype)
    if torch.version.hip:
        return
    with PACKAGE.importing():
        from sglang.kernels.jit.utils.compile.parallel import parallel_compile
        from sglang.kernels.ops.activation.activation import silu_and_mul
        from sglang.kernels.ops.quantization.fp8_kernel import (
            scaled_fp8_quant,
            sglang_per_token_group_quant_fp8,
        )
        from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

    def row(width: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.zeros(1, width, dtype=dtype, device="cuda")

    ids = row(_SORTED_IN_ONE_BLOCK, torch.int32)
    launches = [partial(moe.moe_align_block_size, ids, 16, shape.experts)]
    if shape.gated:
        launches.append(partial(silu_and_mul, row(2 * shape.ffn)))
    if block := SHARDING.fp8_block(shape):
        group = block[0]  # along F
        launches += [
            partial(sglang_per_token_group_quant_fp8, row(shape.hidden), block[1]),
            partial(sglang_per_token_group_quant_fp8, row(shape.ffn), group),
        ]
        sort = {"sorted_token_ids": ids[0], "num_tokens_post_padded": ids[0, :1]}
        launches.append(partial(per_token_group_quant, row(shape.ffn), group_size=group, **sort))
    elif formats.is_fp8(shape):
        by_token = formats.scales_each_token(shape)
        scale = None if by_token else torch.ones((), device="cuda")
        quantize = partial(scaled_fp8_quant, use_per_token_if_dynamic=by_token)
        launches.append(partial(quantize, row(shape.hidden), scale))
    torch.cuda.synchronize()  # the threads launch on another stream
    try:
        parallel_compile(launches)
    except (OSError, RuntimeError) as error:
        raise MoetuneError(
            f"SGLang could not build its CUDA kernels, for which it needs nvcc and ninja: {error}"
        ) from error
    torch.cuda.synchronize()
