"""A target for the stub driver, with every kind of Triton kernel and some that cannot build.

Its answer and its time are the fake GPU's.
"""

import os
import time
from functools import partial

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.tuner import fake_gpu
from tests.tuner.fake_gpu import check_shape, default_config  # noqa: F401

SCALE = tl.constexpr(2)


_BREAKDOWNS = {32: os.abort, 128: partial(time.sleep, 3600)}


@triton.constexpr_function
def _compiles(size):
    globals()["_BREAKDOWNS"].get(size, int)()  # out of sight of Triton's hashing
    return size != 256


@triton.jit
def _scaled(x):
    return x * SCALE


@triton.jit
def _up(out, rows, SIZE: tl.constexpr, DTYPE: tl.constexpr, FUNCTION: tl.constexpr):
    tl.static_assert(_compiles(SIZE), "no such tile")
    tl.store(out + tl.arange(0, SIZE), _scaled(FUNCTION(rows)).to(DTYPE))


@triton.heuristics({"ROW": lambda args: 0})
@triton.jit
def _down(source, out, ROW: tl.constexpr):
    tl.store(out, _scaled(tl.max(source.load([ROW, 0]))))


@gluon.jit
def _combine(descriptor, out, LAYOUT: gl.constexpr):
    index = gl.arange(0, 128, layout=LAYOUT)
    gl.store(out + index, index.to(gl.float16))


def bind(shape, inputs, config):
    layer, out = fake_gpu.bind(shape, inputs, config), inputs.hidden
    weights = inputs.w_up.flatten(0, 1)
    shared = gl.NVMMASharedLayout.get_default_for([16, 16], gl.float16)

    def call():
        _up[(1,)](out, len(out), config["up_size"], tl.float16, _scaled)
        _down[(1,)](TensorDescriptor.from_tensor(weights, [config["down_size"], 16]), out)
        descriptor = GluonDescriptor.from_tensor(weights, [16, 16], shared)
        _combine[(1,)](descriptor, out, gl.BlockedLayout([1], [32], [4], [0]))
        return layer()

    return call
