"""Checks that a repeated launch gets the binary and the arguments that Triton would give it.

A script, because a process that has the interpreter switched on cannot compile. No GPU is needed:
binaries are built for an H100, and launches are recorded in place of being made.
"""

from enum import IntEnum
from functools import partial
from unittest import mock

import torch
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from moetune.kernels import cache, checks, grouped_mm, launcher, layer, schedule, topk
from moetune.spec import Shape
from moetune.spec.devices import find_device
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.defaults import default_gemm
from tests.kernels.offline import pretend_to_have

H100 = find_device("NVIDIA H100 80GB HBM3")
launches = []


def record(binary, x, y, z, stream, function, metadata, more, enter, leave, *arguments):
    described = [
        (one.dtype, one.shape) if isinstance(one, torch.Tensor) else getattr(one, "shape", one)
        for one in arguments
    ]
    launches.append((binary.hash, (x, y, z), described))


def empty(*shape, dtype=torch.bfloat16, offset=0):
    return torch.empty(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


def layer_call(tokens, dtype=torch.bfloat16, offset=0, ids=torch.int32):
    config = rules.default_config(H100, Shape(4, 2, 128, 64), tokens)
    return partial(
        layer.fused_experts,
        empty(tokens, 128, dtype=dtype, offset=offset),
        empty(4, 128, 128, dtype=dtype),
        empty(4, 128, 64, dtype=dtype),
        empty(tokens, 2, dtype=torch.float32),
        empty(tokens, 2, dtype=ids),
        config,
    )


def launches_of(calls):
    launches.clear()
    for call in calls:
        call()
    return list(launches)


if __name__ == "__main__":
    pretend_to_have(H100)
    gemm = default_gemm(H100, 2, 8, 64, 64)
    calls = [
        layer_call(1), layer_call(2), layer_call(1, offset=1), layer_call(1, torch.float16),
        layer_call(1, ids=torch.int64), layer_call(100), layer_call(101),
        partial(topk.fused_topk, empty(3, 8), 2),
        partial(schedule.schedule_tiles, empty(3, dtype=torch.int32), 9, IntEnum("M", "ONE").ONE),
        partial(grouped_mm.grouped_mm, empty(2, 4, 64), empty(2, 64, 64), None, gemm),
        partial(grouped_mm.grouped_mm, empty(2, 4, 64), empty(2, 64, 64).mT, None, gemm),
    ]  # fmt: skip
    with (
        mock.patch.object(CompiledKernel, "_init_handles"),
        mock.patch.object(CompiledKernel, "run", record),
        mock.patch.object(checks, "tensor_device", lambda _: H100),
        mock.patch.object(torch.cuda, "current_device", int),
        # The CPU's allocator aligns to 64 bytes only.
        mock.patch.object(launcher, "_ALIGNMENT", 64),
        mock.patch.object(cache, "first_kept_row", lambda *_: 0),
    ):
        with mock.patch.object(launcher, "_may_repeat", lambda _: False):
            expected = launches_of(calls)
        assert launches_of(calls) == expected
        with mock.patch.object(JITFunction, "__getitem__", side_effect=AssertionError("searched")):
            assert launches_of(calls) == expected
    print(len(expected))
