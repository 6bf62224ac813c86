"""The MoE block of two transformers models, router included: "moetune" beside "grouped_mm".

    python benchmarks/transformers_block.py

Eager times run from an idle GPU to the end of the block's work, so they include the host's share.
Graph times are of CUDA-graph replays from a cold L2 cache. Both alternate the two implementations.
"""

import time
from functools import partial
from statistics import median

import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import moetune
from moetune.bench.contest import ROUNDS, compete, seeded_normal
from moetune.ops import reference
from moetune.tuner.workers.cuda import Card
from moetune.weights import weight_format

DTYPE = "bf16"
TOKENS = (1, 4096)
IMPLEMENTATIONS = ("moetune", "grouped_mm")
MODELS = {
    "Qwen3-30B-A3B": (
        Qwen3MoeSparseMoeBlock,
        transformers.Qwen3MoeConfig(
            hidden_size=2048, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8,
            norm_topk_prob=True,
        ),
    ),
    "Mixtral-8x7B": (
        MixtralSparseMoeBlock,
        transformers.MixtralConfig(
            hidden_size=4096, intermediate_size=14336, num_local_experts=8, num_experts_per_tok=2
        ),
    ),
}  # fmt: skip


def run_as(block, implementation, hidden):
    block.experts.config._experts_implementation_internal = implementation
    return block(hidden)[0]


def bind(block, implementation, hidden):
    return partial(run_as, block, implementation, hidden)


def eager_us(card, calls):
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            card.synchronize()
            started = time.perf_counter()
            call()
            card.synchronize()
            samples[name].append((time.perf_counter() - started) * 1e6)
    return {name: median(found) for name, found in samples.items()}


def compared(times_us):
    ours, theirs = map(times_us.get, IMPLEMENTATIONS)
    return f"{ours:.0f} us against {theirs:.0f} us, {theirs / ours:.2f}x" if theirs else "no peer"


@torch.no_grad()
def main():
    card = Card()
    normal = seeded_normal(card, DTYPE)
    print(f"{card.device.name}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name, (kind, config) in MODELS.items():
        with torch.device("meta"):
            block = kind(config).eval()
        weights = {
            k: normal(p.shape).mul_(p.shape[-1] ** -0.5) for k, p in block.named_parameters()
        }
        block.load_state_dict(weights, assign=True)
        experts = block.experts
        for tokens in TOKENS:
            hidden = normal(1, tokens, config.hidden_size)
            routing = block.gate(hidden[0])[1:]
            expected = reference.fused_experts(
                hidden[0], experts.gate_up_proj, experts.down_proj, *routing
            )
            binders = {one: partial(bind, block, one) for one in IMPLEMENTATIONS}
            error_of = partial(reference.output_error, expected=expected)
            graphs = compete(card, binders, [hidden], error_of, weight_format(DTYPE).tolerance)
            eager = eager_us(card, {one: binder(hidden) for one, binder in binders.items()})
            match = moetune.explain(experts.down_proj, config.num_experts_per_tok, tokens).match
            print(
                f"{name} T={tokens} ({match} config): eager {compared(eager)}; "
                f"graph {compared(graphs.latency_us)}",
                *graphs.skipped.values(),
                flush=True,
            )


if __name__ == "__main__":
    main()
