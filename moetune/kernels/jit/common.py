"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moetune import spec

FP8_BLOCK = tl.constexpr(spec.FP8_BLOCK)
FP8_LARGEST = tl.constexpr(448.0)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Under dependent launch, wait for the kernel before and let the next one get ready."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_experts(ids, expert_map, map_size, route, mask, E: tl.constexpr):
    """Each route's local expert, or E for a route that no expert of this rank serves."""
    expert = tl.load(ids + route, mask=mask, other=-1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < map_size), other=-1)
    return tl.where((expert >= 0) & (expert < E), expert, E).to(tl.int32)


@triton.jit
def to_fp8(values, DTYPE: tl.constexpr):
    """Each row as FP8 values, and their scale."""
    scale = tl.maximum(tl.reduce(tl.abs(values), 1, larger), 1e-10) / FP8_LARGEST
    return (values * (1 / scale)[:, None]).to(DTYPE), scale
