"""Builds the example target's default and largest tiles for an H100, and prints their products.

A script, because a process that has the interpreter switched on cannot compile.
"""

import torch
from sorted_gemm.binding import bind
from sorted_gemm.target import TARGET

from moetune.spec import Shape
from moetune.spec.devices import find_device
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workloads
from tests.kernels.offline import compiling_for

H100 = find_device("NVIDIA H100 80GB HBM3")

for dtype, largest in (("fp16", False), ("bf16", True)):
    shape = Shape(2, 2, 256, 192, dtype)
    inputs = Workloads(shape, Routing(), 0, H100, torch.device("cpu"))[4].calls[0]
    config = TARGET.default_config(H100, shape, 4)
    if largest:
        config = TARGET.search_space(H100, shape, 4)["tile"][-1]
    with compiling_for(H100) as kernels:
        bind(shape, inputs, config)()
    assert len(kernels) == 2
    assert all(kernel.metadata.shared <= H100.smem_bytes for kernel in kernels)
    print(*(name for name in ("mma.sync", "wgmma") if name in kernels[0].asm["ptx"]))
