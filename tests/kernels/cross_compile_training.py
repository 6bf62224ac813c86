"""Builds the kernels of training for one architecture, as `cross_compile` does the others."""

import json
import sys

import torch

from moetune.kernels.call import checked_call
from moetune.kernels.projection import Extras
from moetune.kernels.training import backward, forward, outer, stages
from moetune.spec import BackwardShape
from moetune.spec.devices import CATALOGUE
from moetune.targets.native import backward_rules, layer_rules
from moetune.targets.native.revision import kernels_run
from tests.kernels.offline import compiling_for, empty

TOKENS = 2048


def build_layer(device, kernels, shape, biased=False):
    e, k, h, f = shape.experts, shape.top_k, shape.hidden, shape.ffn
    inputs = [empty(TOKENS, h), empty(e, shape.up_width, h), empty(e, h, f)]
    inputs.append(empty(TOKENS, k, dtype=torch.float32))
    biases = [empty(*w.shape[:2]) if biased else None for w in inputs[1:3]]
    call = checked_call(
        *inputs, empty(TOKENS, k, dtype=torch.int32), activation=shape.activation,
        up_extras=Extras(bias=biases[0]), down_extras=Extras(bias=biases[1]),
    )  # fmt: skip
    grad, z = forward.forward(call, layer_rules.default_config(device, shape.in_variant(), TOKENS))
    into = [x if x is None else backward.new_gradient(x) for x in (*inputs, *biases)]
    config, before = backward_rules.default_config(device, shape, TOKENS), len(kernels)
    backward.backward(call, grad, z, backward.Gradients(*into), config)
    missed = {kernel.name for kernel in kernels[before:]} - kernels_run(shape, config)
    assert biased or not missed, f"the revision of {config} misses {missed}"


def build_stages():
    weights, ids = empty(5, 6, dtype=torch.float32), empty(5, 6, dtype=torch.int32)
    stages.topk_gradient(weights, weights, ids, empty(5, 160), "softmax", False)
    stages.silu_and_mul_gradient(empty(4, 33), empty(4, 66))
    stages.unpermute_rows_gradient(empty(5, 64), ids, weights, 1.0, 30)
    outer.grouped_mm_over_rows(empty(900, 272).T, empty(900, 328), empty(6, dtype=torch.int32))


if __name__ == "__main__":
    device = next(device for device in CATALOGUE if device.arch == sys.argv[1])
    with compiling_for(device) as kernels:
        build_layer(device, kernels, BackwardShape(8, 3, 448, 384))
        build_layer(device, kernels, BackwardShape(5, 2, 63, 33, "bf16", "gelu_no_mul"), True)
        build_stages()
    found = {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "spare_smem_bytes": device.smem_bytes - max(kernel.metadata.shared for kernel in kernels),
    }
    print(json.dumps(found))
