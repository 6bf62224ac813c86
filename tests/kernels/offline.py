"""Compiles the launches that a call would make, for any GPU, with none present."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moetune.kernels import checks, layer
from moetune.kernels.triton_api import OfflineDriver

ROOT = Path(__file__).parents[2]
FP8 = torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def pretend_to_have(device):
    if device.capability:
        target = GPUTarget("cuda", device.capability, 32)
    else:
        target = GPUTarget("hip", device.arch, device.warp_size)
    OfflineDriver(target).activate()


def run_without_the_interpreter(script, *arguments, folder=ROOT):
    """What one of these scripts prints, as JSON. It imports the `moetune` in `folder`."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{script}", *arguments],
        cwd=folder,
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@contextmanager
def compiling_for(device):
    """Inside, kernels are compiled instead of launched. Yields the list that collects them."""
    pretend_to_have(device)
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(checks, "tensor_device", lambda _: device),
    ):
        yield kernels


def call_layer(shape, tokens, config):
    fp8 = shape.dtype == "fp8_block"
    dtype = torch.float16 if shape.dtype == "fp16" else torch.bfloat16
    sizes = [
        (shape.experts, shape.up_width, shape.hidden),
        (shape.experts, shape.hidden, shape.ffn),
    ]
    scales = [
        empty(e, n // 128, k // 128, dtype=torch.float32) if fp8 else None for e, n, k in sizes
    ]
    layer.fused_experts(
        empty(tokens, shape.hidden, dtype=dtype),
        *(empty(*size, dtype=FP8 if fp8 else dtype) for size in sizes),
        empty(tokens, shape.top_k, dtype=torch.float32),
        empty(tokens, shape.top_k, dtype=torch.int32),
        config,
        activation=shape.activation,
        w_up_scale=scales[0],
        w_down_scale=scales[1],
    )
