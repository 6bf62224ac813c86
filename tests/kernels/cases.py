"""Inputs and configs that the kernel tests share. They run on the GPU if there is one."""

from dataclasses import replace

import pytest
import torch

from moetune.kernels import checks
from moetune.kernels.layer import fused_experts
from moetune.ops import reference
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = torch.bfloat16 if GPU else torch.float16
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

GEMMS = {
    "pointer": GemmConfig(32, 64, 64, 3, 4),
    "pointer-swap": GemmConfig(16, 32, 128, 3, 2, swap=1),
    "pointer-persistent": GemmConfig(64, 64, 32, 2, 4, persistent=1),
    "tma": GemmConfig(64, 128, 64, 2, 4, tma=1),
    "tma-swap": GemmConfig(16, 128, 64, 3, 4, tma=1, swap=1),
    "tma-persistent": GemmConfig(64, 128, 64, 2, 4, tma=1, persistent=1),
    "split": GemmConfig(16, 64, 32, 3, 4, tma=1, swap=1, splits=4),
    "specialized": GemmConfig(160, 256, 64, 4, 8, tma=1, persistent=1, specialized=1),
    "specialized-swap": GemmConfig(96, 128, 64, 3, 4, tma=1, swap=1, persistent=1, specialized=1),
    "overlap": GemmConfig(160, 256, 64, 4, 8, tma=1, persistent=1, specialized=1, overlap=1),
    "paired": GemmConfig(128, 128, 64, 3, 4, tma=1, persistent=1, specialized=1),
    "deep": GemmConfig(64, 128, 64, 8, 4, tma=1, swap=1, persistent=1, specialized=1),
}
DIRECT = GemmConfig(1, 32, 128, 1, 4)
HOPPER = GPU and checks.current_device().capability == 90


def gemm_config(name):
    config = DIRECT if name == "direct" else GEMMS[name]
    if config.specialized and GPU and not HOPPER:
        return GEMMS["tma"]
    return config


def named(*names):
    """These configs as test cases. Without a GPU, a specialized one would only repeat another."""
    return [case(name) for name in names]


def case(name, *more):
    needs_gpu = name in GEMMS and GEMMS[name].specialized
    return pytest.param(name, *more, marks=[pytest.mark.gpu] if needs_gpu else [])


def sizes_around_tile_edges(block_m):
    """Group sizes, some empty. The specialized kernel has an edge every 32 rows as well."""
    sizes = [0, 1, block_m - 1, block_m, 0, block_m + 1]
    if GPU:
        sizes += [31, 32, 33, 63, 64, 65, 96, 97, 127, 128, 129, 160, 161, 257, 321]
    sizes.append(2 * block_m + 1)
    return [*sizes, -sum(sizes) % 3, 0]  # whole tokens also with a top-k of 3


def shuffled_ids(sizes, top_k):
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return ids[torch.randperm(len(ids))].view(-1, top_k).int().to(DEVICE)


def layer_config(name="tma-swap", inline=0, block=128, threads=256, *, down=None, pin=0, scatter=0):
    sched = SchedConfig(block, threads, inline, pin)
    up, down = replace(gemm_config(name), overlap=0), gemm_config(down or name)
    return LayerConfig(sched, up, replace(down, scatter=scatter)).flat()


def randn(*shape, dtype=HALF, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def random_ids(tokens, top_k, experts):
    return torch.rand(tokens, experts, device=DEVICE).argsort()[:, :top_k].int().contiguous()


def layer_inputs(tokens, experts, top_k, hidden, ffn, dtype=HALF, gated=True):
    return [
        randn(tokens, hidden, dtype=dtype),
        randn(experts, ffn * (1 + gated), hidden, dtype=dtype, scale=hidden**-0.5),
        randn(experts, hidden, ffn, dtype=dtype, scale=ffn**-0.5),
        torch.rand(tokens, top_k, device=DEVICE) + 0.1,
        random_ids(tokens, top_k, experts),
    ]


def among_nans(tensor, margin=16):
    """The same values as a view whose every row and matrix is surrounded by NaN."""
    padded = tensor.new_full([size + 2 * margin for size in tensor.shape], torch.nan)
    view = padded[tuple(slice(margin, margin + size) for size in tensor.shape)]
    return view.copy_(tensor)


def assert_close(out, expected):
    assert reference.output_error(out, expected) < checks.FORMATS[out.dtype].tolerance


def assert_replays_with_changed_routing(inputs, config):
    sizes = (*inputs[4].shape, len(inputs[1]))
    fused_experts(*inputs, config)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fused_experts(*inputs, config)
    for ids in (random_ids(*sizes), torch.zeros_like(inputs[4]), random_ids(*sizes) - 1):
        inputs[4].copy_(ids)
        graph.replay()
        assert_close(out, reference.fused_experts(*inputs))


def assert_replays_side_by_side(run, run_plainly, ids, routings):
    """Two graphs on two streams. Neither has all its programs running, yet neither may hang."""
    run()
    graphs, outs = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outs += [run() for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in graphs]
    for routing in routings:
        ids.copy_(routing)
        expected = run_plainly()
        torch.cuda.synchronize()
        for graph, stream in [*zip(graphs, streams, strict=True)] * 10:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(out, expected) for out in outs)
