"""Builds every kernel for one architecture and prints what came out, as JSON.

A script, because a process that has the interpreter switched on cannot compile.
"""

import json
import random
import sys
from itertools import product

import torch

from moetune.kernels import activation, grouped_mm, permute, schedule, topk
from moetune.spec import Shape, UnorderedShape
from moetune.spec.devices import CATALOGUE
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.clusters import CLUSTERED
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig, flatten
from moetune.targets.native.defaults import default_gemm
from moetune.targets.native.resources import smem_bytes
from moetune.targets.native.revision import kernels_run
from moetune.targets.native.space import swapped_fp8_config
from tests.kernels.offline import call_layer, compiling_for, empty

INSTRUCTIONS = ("mma.sync", "wgmma", "tcgen05", "v_mfma", "cp.async.bulk.tensor", "setmaxnreg")
DIRECT = GemmConfig(1, 8, 512, 1, 2)
SPLIT = GemmConfig(16, 64, 128, 2, 4, splits=4)
KIMI_K2 = Shape(384, 8, 7168, 256, "int4_g32")
DEEPSEEK_V3 = Shape(256, 8, 7168, 256)
SCATTER = GemmConfig(16, 64, 128, 2, 4, scatter=1)


def layers(device):
    """One layer for each family of kernels: its shape, its tokens and its config."""
    shape, odd = Shape(128, 8, 2048, 768), Shape(5, 3, 63, 33, "fp16", "relu2_no_mul")
    by_default = [(shape, 8), (shape, 4096), (odd, 4096)]
    by_default.append((UnorderedShape.like(shape), 4096))
    direct = [odd]
    if device.capability >= 89:
        fp8 = Shape(128, 8, 2048, 768, "fp8_block")
        by_default += [(fp8, 64), (fp8, 4096)]
        direct.append(fp8)
    for one, tokens in by_default:
        yield one, tokens, rules.default_config(device, one, tokens)
    for one in direct:
        yield one, 2, LayerConfig(SchedConfig(64, 128), DIRECT, DIRECT).flat()
    yield shape, 8, LayerConfig(SchedConfig(64, 128), SPLIT, SCATTER).flat()
    space, rng = rules.search_space(device, shape, 512), random.Random(0)
    default = rules.default_config(device, shape, 512)
    yield shape, 512, default | rng.choice(space["up"]) | rng.choice(space["down"])


def build_layers(device, kernels):
    for shape, tokens, config in layers(device):
        before = len(kernels)
        call_layer(shape, tokens, config)
        launched = {kernel.name for kernel in kernels[before:]}
        covered = {name.removesuffix("_fp8") for name in kernels_run(shape, config)}
        assert launched <= covered, f"the revision of {config} misses {launched - covered}"


def build_other_formats(device):
    """With gpt-oss's biases and activation, as a tile and, where that is the default, directly."""
    dtypes = ["bf16", "int4_g64", "mxfp4", "nvfp4"] + ["fp8_channel"] * (device.capability >= 89)
    for dtype, tokens in product(dtypes, (1, 256) if device.capability == 90 else (256,)):
        shape = Shape(32, 4, 2880, 2880, dtype)
        config = rules.default_config(device, shape, tokens)
        call_layer(shape, tokens, config, extras=True, activation="swiglu_oai")
    if device.capability == 90:
        # One step, a K that ends within a block, and a short K in runs of tiles.
        for shape, tokens in ((Shape(32, 4, 256, 736, "mxfp4"), 8), (KIMI_K2, 4096)):
            call_layer(shape, tokens, rules.default_config(device, shape, tokens))
        call_layer(DEEPSEEK_V3, 4096, rules.default_config(device, DEEPSEEK_V3, 4096))  # paced
        shape = Shape(128, 8, 2048, 768)
        call_layer(shape, 512, rules.default_config(device, shape, 512))  # merged, and held
        call_layer(shape, 64, rules.default_config(device, shape, 4096), activation="swiglu_step")
        down = flatten("down", CLUSTERED)  # or under an older Triton, its stand-in
        call_layer(shape, 4096, rules.default_config(device, shape, 4096) | down)
        fp8 = Shape(128, 8, 2048, 768, "fp8_block")
        call_layer(fp8, 4096, rules.default_config(device, fp8, 4096) | {"down_overlap": 1})


def build_swapped_fp8(device, kernels):
    """The tallest has the largest exchange, for which the estimate of shared memory must allow."""
    shape, tile = Shape(128, 8, 2048, 768, "fp8_block"), swapped_fp8_config(64)
    call_layer(shape, 512, LayerConfig(SchedConfig(64, 128), tile, tile).flat())
    needed = max(kernel.metadata.shared for kernel in kernels[-3:])
    assert needed <= smem_bytes(tile, device, shape.weights)


def build_batch_invariant(device):
    """From the direct config of one token, which is the furthest from an invariant one."""
    for dtype in ["bf16"] + ["fp8_block", "fp8_block64"] * (device.capability == 90):
        shape = Shape(256, 8, 7168, 256, dtype)
        call_layer(shape, 1, rules.default_config(device, shape, 1), batch_invariant=True)


def build_stages(device):
    ids = empty(500, 8, dtype=torch.int64)
    topk.fused_topk(empty(5, 160), 6)
    topk.fused_topk(empty(5, 48), 5, "sigmoid", True, bias=empty(48), groups=6, top_groups=2)
    direct = LayerConfig(SchedConfig(64, 128), DIRECT, DIRECT).flat()
    for dtype, padding in ((torch.bfloat16, empty(2, dtype=torch.bool)), (torch.float32, None)):
        router = topk.checked_router(empty(2, 72, dtype=dtype), 6, padding=padding)
        call_layer(Shape(72, 6, 512, 128), 2, direct, router=router)
    permute.permute(empty(500, 7168), ids, 48, expert_map=empty(384, dtype=torch.int32))
    schedule.schedule_tiles(empty(7, dtype=torch.int64), 140, 16)
    activation.silu_and_mul(empty(4, 66))
    gemm = default_gemm(device, 6, 400, 352, 128)
    grouped_mm.grouped_mm(empty(400, 128), empty(6, 128, 352), empty(6, dtype=torch.int32), gemm)


if __name__ == "__main__":
    device = next(device for device in CATALOGUE if device.arch == sys.argv[1])
    with compiling_for(device) as kernels:
        build_layers(device, kernels)
        build_other_formats(device)
        if device.capability == 90:
            build_swapped_fp8(device, kernels)
        build_stages(device)
        usual = len(kernels)
        build_batch_invariant(device)
    if device.capability == 90:
        gemms = [one.asm["ptx"] for one in kernels[usual:] if one.name == "grouped_gemm"]
        assert all("rcp.approx.ftz" in up for up in gemms[::2]), "not Hopper's activation"
        assert not any("mma.sync" in fp8 for fp8 in gemms[2:]), "not Hopper's FP8 instruction"
    code = "".join(kernel.asm["ptx" if device.capability else "amdgcn"] for kernel in kernels)
    found = {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "instructions": [name for name in INSTRUCTIONS if name in code],
        "fused_multiply_add": all(kernel.metadata.enable_fp_fusion for kernel in kernels),
        "spare_smem_bytes": device.smem_bytes - max(kernel.metadata.shared for kernel in kernels),
    }
    print(json.dumps(found))
