"""Compiles each form of the Hopper kernels, to learn whether an untested Triton can. Needs no GPU.

Run as a program, it exits 0, or prints the cause and exits 1. Triton caches what it builds.
"""

import sys
from typing import Any

import torch

from moetune.kernels.launcher import FLOAT_OPTIONS
from moetune.kernels.triton_api import (
    HOPPER,
    OfflineDriver,
    clustered_kernel,
    hopper_descriptor,
    hopper_kernel,
    merged_kernel,
    widening_down_kernel,
    widening_kernel,
)
from moetune.targets.native.clusters import triton_has_clusters

_SIZE = 512  # of every dimension
_BLOCK_N = 256
_STEP_BYTES = 128


def _empty(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((_SIZE, _SIZE), dtype=dtype, device="meta")


def _compile(dtype: torch.dtype, **form: Any) -> None:
    kernel, describe, unit = hopper_kernel(dtype.itemsize, "b_scale" in form)

    def blocks(rows: int) -> Any:
        block = [rows, _STEP_BYTES // dtype.itemsize]
        return describe(_empty(dtype), [_SIZE, _SIZE], [_SIZE, 1], block)

    # A parameter that is not named is None, which switches its feature off.
    arguments = dict.fromkeys(kernel.arg_names) | {
        "a": _empty(dtype) if form.get("TOP_K") else blocks(min(unit, form.get("BLOCK_M", unit))),
        "b": blocks(_BLOCK_N // 2),
        "c": _empty(torch.bfloat16),
        "tiles": _empty(torch.int32),
        "order": _empty(torch.int32),
    }
    arguments |= dict.fromkeys(("rows", "stride_a", "expert_rows", "N", "K"), _SIZE)
    arguments |= dict.fromkeys(("GATED", "SWAP", "OVERLAP", "ZEROES", "PACED"), False)
    arguments |= {"BLOCK_M": 128, "BLOCK_N": _BLOCK_N, "STAGES": 3, "K_MAJOR": True, "PDL": True}
    arguments |= {"TOP_K": 0, "ACTIVATION": "none", "EVICTION": "", "num_warps": 8, "maxnreg": 168}
    kernel.warmup(grid=(1,), **arguments | FLOAT_OPTIONS | form)


def _compile_merged() -> None:
    kernel, values, describe = merged_kernel(), _empty(torch.bfloat16), hopper_kernel(2)[1]
    weights = describe(values, [_SIZE, _SIZE], [_SIZE, 1], [_BLOCK_N // 2, _STEP_BYTES // 2])
    arguments = dict.fromkeys(kernel.arg_names) | dict.fromkeys(("w_up", "w_down"), weights)
    arguments |= dict.fromkeys(("hidden", "activated", "results"), values)
    arguments |= dict.fromkeys(("tiles", "order"), _empty(torch.int32))
    arguments |= dict.fromkeys(("stride", "held_rows", "up_rows", "down_rows", "H", "F"), _SIZE)
    arguments |= {"TOP_K": 2, "ACTIVATION": "silu", "GATED": True, "EVICTION": "", "PDL": True}
    arguments |= {"BLOCK_M": 64, "BLOCK_N": _BLOCK_N, "STAGES": 3, "SWAP": True}
    kernel.warmup(grid=(1,), num_warps=8, maxnreg=168, **arguments | FLOAT_OPTIONS)


def _compile_clustered() -> None:
    kernel, describe_rows, describe_weights = clustered_kernel()
    values = _empty(torch.bfloat16)
    blocks = values, [_SIZE, _SIZE], [_SIZE, 1], [_BLOCK_N, _STEP_BYTES // 2]
    kernel.warmup(
        describe_rows(*blocks), describe_weights(*blocks), values, _empty(torch.int32),
        grid=(1,), rows=_SIZE, expert_rows=_SIZE, N=_SIZE, K=_SIZE, EVICTION="", STAGES=3,
        K_MAJOR=True, ZEROES=True, PDL=True, num_ctas=2, num_warps=8, maxnreg=168, **FLOAT_OPTIONS,
    )  # fmt: skip


def _compile_widening() -> None:
    kernel, describe = widening_kernel(_STEP_BYTES)
    words, block = _empty(torch.int32), [64, _STEP_BYTES // 4]
    arguments = dict.fromkeys(kernel.arg_names)
    arguments |= dict.fromkeys(("a", "c", "b_scale", "b_bias"), _empty(torch.bfloat16))
    arguments |= dict.fromkeys(("tiles", "order"), words)
    arguments |= dict.fromkeys(("stride_a", "expert_rows", "N", "K"), _SIZE)
    arguments |= {"b": describe(words, [_SIZE, _SIZE], [_SIZE, 1], block), "PDL": True}
    arguments |= {"TOP_K": 2, "ACTIVATION": "silu", "GATED": True, "EVICTION": ""}
    arguments |= {"CODE": "int4", "GROUP": 32, "BLOCK_M": 96, "BLOCK_K": 2 * _STEP_BYTES}
    kernel.warmup(grid=(1,), **arguments | FLOAT_OPTIONS | {"STAGES": 2, "RUN": 2})


def _compile_widening_down() -> None:
    kernel = widening_down_kernel()
    arguments = dict.fromkeys(kernel.arg_names)
    arguments |= dict.fromkeys(("a", "c", "b_scale", "b_bias", "weights"), _empty(torch.bfloat16))
    arguments |= dict.fromkeys(("b", "ids"), _empty(torch.int32))
    sizes = "map_size", "tokens", "stride_be", "stride_bn", "E", "N", "K", "BLOCK_K"
    arguments |= dict.fromkeys(sizes, _SIZE) | {"TOP_K": 2, "SLOTS": 2, "CODE": "int4", "GROUP": 32}
    kernel.warmup(grid=(1,), **arguments | FLOAT_OPTIONS | {"PDL": True})


def _compile_training() -> None:
    from moetune.kernels.jit.training.fused_gemm import fused_gemm
    from moetune.kernels.jit.training.outer_specialized import specialized_outer

    values, floats, indices = map(_empty, (torch.bfloat16, torch.float32, torch.int32))

    def blocks(*block: int) -> Any:
        strides = [_SIZE] * (len(block) - 1) + [1]
        return hopper_descriptor(values, [_SIZE] * len(block), strides, list(block))

    shared = {"a": values, "order": indices, "stride_a": _SIZE, "TOP_K": 2, "BLOCK_M": 128}
    shared |= {"BLOCK_N": _BLOCK_N, "STAGES": 3, "PDL": True, "num_warps": 8, "maxnreg": 168}
    shared |= FLOAT_OPTIONS
    fused_gemm.warmup(
        grid=(1,), b=blocks(64, _BLOCK_N), z=values, activated=values, z_grad=values, dots=floats,
        routing_weights=floats, scale=1.0, tiles=indices, expert_rows=_SIZE,
        F=_SIZE, K=_SIZE, ACTIVATION="silu", **shared,
    )  # fmt: skip
    specialized_outer.warmup(
        grid=(1,), b=blocks(1, 64, _BLOCK_N), c=blocks(1, 128, _BLOCK_N // 2), offsets=indices,
        tiles=_SIZE, M=_SIZE, N=_SIZE, BLOCK_K=64, TRANSPOSED=False, **shared,
    )  # fmt: skip


def compile_every_form() -> None:
    OfflineDriver(HOPPER).activate()
    up = {"TOP_K": 2, "ACTIVATION": "silu", "GATED": True}
    _compile(torch.bfloat16, **up, BLOCK_M=96, SWAP=True, pending=_empty(torch.int32))
    _compile(torch.bfloat16, OVERLAP=True, ZEROES=True, pending=_empty(torch.int32))
    prefetching = {"b_values": _empty(torch.bfloat16), "stride_b": _SIZE}
    _compile(torch.bfloat16, **up, **prefetching, PACED=True)
    _compile(torch.bfloat16, c=_empty(torch.int32), BLOCK_M=160, OVERLAP=True)  # compact rows
    fp8 = torch.float8_e4m3fn
    scales = dict.fromkeys(("a_scale", "b_scale"), _empty(torch.float32))
    quantizing = {"c": _empty(fp8), "c_scale": _empty(torch.float32)}
    chained = {"pending": _empty(torch.int32)}
    _compile(fp8, **up, **scales, **quantizing, **chained, num_warps=4)
    _compile(fp8, **scales, destinations=_empty(torch.int32), span=2, BLOCK_M=32, num_warps=4)
    _compile(fp8, **scales, **chained, c=_empty(torch.int16), OVERLAP=True, num_warps=4)
    by_row = dict.fromkeys(("a_scale", "b_factor"), _empty(torch.float32))
    _compile(fp8, **up, **by_row, FACTORS=1, BLOCK_M=32, SWAP=True)
    _compile_merged()
    if triton_has_clusters():
        _compile_clustered()
    _compile_widening()
    _compile_widening_down()
    _compile_training()


if __name__ == "__main__":
    try:
        compile_every_form()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps it once for each call on the way
            cause = cause.__cause__
        print(f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[-1])
        sys.exit(1)
