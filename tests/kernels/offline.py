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
from moetune.kernels.projection import Extras
from moetune.kernels.triton_api import OfflineDriver

ROOT = Path(__file__).parents[2]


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


def call_layer(shape, tokens, config, extras=False, activation=None, **options):
    """With `extras`, the layer has biases, and whatever else its format may have."""
    weights, experts = shape.weights, shape.experts
    dtype = getattr(torch, weights.token_dtype)

    def projection(rows, columns):
        values = weights.storage_dtype, (experts, rows, columns // weights.per_element)
        scales = weights.scale_dtypes[0], weights.scale_shape(experts, rows, columns)
        values, scales = (
            size and empty(*size, dtype=getattr(torch, kind)) for kind, size in (values, scales)
        )
        zero = empty(*scales.shape, dtype=torch.uint8) if weights.takes_zeros else None
        factor = empty(experts, dtype=torch.float32) if weights.takes_global_scale else None
        more = Extras(zero, factor, empty(experts, rows, dtype=dtype))
        return values, scales, more if extras else Extras()

    w_up, up_scale, up_extras = projection(shape.up_width, shape.hidden)
    w_down, down_scale, down_extras = projection(shape.hidden, shape.ffn)
    if extras and not weights.scaled:  # as transformers holds gpt-oss
        w_up, up_extras = w_up.mT.contiguous().mT, up_extras._replace(interleaved=True)
    layer.fused_experts(
        empty(tokens, shape.hidden, dtype=dtype),
        w_up,
        w_down,
        empty(tokens, shape.top_k, dtype=torch.float32),
        empty(tokens, shape.top_k, dtype=torch.int32),
        config,
        activation=activation or shape.activation,
        w_up_scale=up_scale,
        w_down_scale=down_scale,
        weights=weights,
        up_extras=up_extras,
        down_extras=down_extras,
        **options,
    )
