"""Warms a layer up for an H100, with none present, and checks what is left to compile.

A script, because a process that has the interpreter switched on cannot compile.
"""

from unittest import mock

import torch

import moetune
from moetune.kernels import cache, checks, triton_api
from moetune.kernels.launcher import listing_launches
from moetune.kernels.topk import checked_router
from moetune.runtime import prepare
from moetune.spec.devices import find_device

H100 = find_device("NVIDIA H100 80GB HBM3")
EXPERTS, TOP_K, HIDDEN, FFN, MOST_TOKENS = 64, 8, 256, 128, 300


def arguments(tokens):
    return (
        torch.empty(tokens, HIDDEN, dtype=torch.bfloat16),
        torch.empty(EXPERTS, 2 * FFN, HIDDEN, dtype=torch.bfloat16),
        torch.empty(EXPERTS, HIDDEN, FFN, dtype=torch.bfloat16),
        torch.empty(tokens, TOP_K),
        torch.empty(tokens, TOP_K, dtype=torch.int32),
    )


def logits(tokens):
    return torch.empty(tokens, EXPERTS, dtype=torch.bfloat16)


if __name__ == "__main__":
    triton_api.OfflineDriver(triton_api.HOPPER).activate()
    cache_hits = []
    triton_api.on_cache_lookup(cache_hits.append)
    with (
        mock.patch.object(checks, "tensor_device", lambda _: H100),
        mock.patch.object(prepare, "load_onto_gpu"),
        mock.patch.object(cache, "first_kept_row", lambda *_: 0),  # as with a GPU's alignment
    ):
        counts = range(1, MOST_TOKENS + 1)
        for router in (None, checked_router(logits(7), TOP_K)):
            prepare.warm_up_like(counts, *arguments(7), router=router, limit=7.0, scale=2.5)
        assert len(cache_hits) > 6
        assert all(cache_hits), "this process had to compile"
        for tokens in range(1, MOST_TOKENS + 1):
            with listing_launches() as launches:
                moetune.fused_experts(*arguments(tokens), limit=7.0, scale=2.5)
                hidden, w_up, w_down, *_ = arguments(tokens)
                moetune.fused_moe(hidden, logits(tokens), w_up, w_down, TOP_K, limit=7.0, scale=2.5)
            assert launches
            for kernel, positional, named in launches:
                assert not triton_api.missing_binary(kernel, *positional, **named), (tokens, kernel)
