"""Builds every kernel for one architecture and prints what came out, as JSON.

A script, because a process that has the interpreter switched on cannot compile.
"""

import json
import random
import sys

import torch

from moetune.kernels import activation, grouped_mm, permute, schedule, topk
from moetune.spec import Shape, UnorderedShape
from moetune.spec.devices import CATALOGUE
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from tests.kernels.offline import call_layer, compiling_for, empty

INSTRUCTIONS = ("mma.sync", "wgmma", "tcgen05", "v_mfma", "cp.async.bulk.tensor", "setmaxnreg")
DIRECT = GemmConfig(1, 8, 512, 1, 2)


def build(device):
    shape, rng = Shape(128, 8, 2048, 768), random.Random(0)
    for tokens in (1, 512, 4096):
        default = rules.default_config(device, shape, tokens)
        space = rules.search_space(device, shape, tokens)
        call_layer(shape, tokens, default)
        call_layer(shape, tokens, default | rng.choice(space["up"]) | rng.choice(space["down"]))
    others = [Shape(5, 3, 63, 33, "fp16", "relu2_no_mul")]
    if device.capability >= 89:
        others.append(Shape(128, 8, 2048, 768, "fp8_block"))
    for other in others:
        for tokens in (64, 4096):
            call_layer(other, tokens, rules.default_config(device, other, tokens))
        call_layer(other, 2, LayerConfig(SchedConfig(64, 128), DIRECT, DIRECT).flat())
    split = GemmConfig(16, 64, 128, 2, 4, splits=4)
    scatter = GemmConfig(16, 64, 128, 2, 4, scatter=1)
    call_layer(shape, 8, LayerConfig(SchedConfig(64, 128), split, split).flat())
    call_layer(shape, 8, LayerConfig(SchedConfig(64, 128), split, scatter).flat())
    call_layer(shape, 16384, rules.default_config(device, UnorderedShape.like(shape), 16384))
    call_layer(shape, 16384, rules.default_config(device, shape, 16384))
    ids = empty(500, 8, dtype=torch.int64)
    topk.fused_topk(empty(5, 160), 6)
    topk.fused_topk(empty(5, 48), 5, "sigmoid", True, bias=empty(48), groups=6, top_groups=2)
    permute.permute(empty(500, 7168), ids, 48, expert_map=empty(384, dtype=torch.int32))
    schedule.schedule_tiles(empty(7, dtype=torch.int64), 140, 16)
    activation.silu_and_mul(empty(4, 66))
    gemm = rules.default_gemm(device, 6, 400, 352, 128)
    grouped_mm.grouped_mm(empty(400, 128), empty(6, 128, 352), empty(6, dtype=torch.int32), gemm)


if __name__ == "__main__":
    device = next(device for device in CATALOGUE if device.arch == sys.argv[1])
    with compiling_for(device) as kernels:
        build(device)
    code = "".join(kernel.asm["ptx" if device.capability else "amdgcn"] for kernel in kernels)
    found = {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "instructions": [name for name in INSTRUCTIONS if name in code],
        "spare_smem_bytes": device.smem_bytes - max(kernel.metadata.shared for kernel in kernels),
    }
    print(json.dumps(found))
