"""Routing: from gating logits to each token's experts and their weights."""

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.jit.topk import route_tokens
from moetune.kernels.launcher import launch
from moetune.spec import MAX_EXPERTS, check_choice, check_size
from moetune.spec.sizes import cdiv, power_of_two

SCORINGS = ("softmax", "sigmoid")
_TOKENS_PER_PROGRAM = 4  # one warp each


def fused_topk(
    gating: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Score all experts in fp32 and pick each token's best. Ties go to the lower id.

    Args:
        gating: [T, E] logits.
        renormalize: divide each token's weights by their sum.
        bias: [E], added to the scores for the choice but not for the weights.
        groups, top_groups: choose only within the best `top_groups` of `groups` equal runs of
            experts. A group counts by its best score, or with a bias by the sum of its best two.

    Returns:
        Weights, fp32, and ids, int32, both [T, top_k] and best first.
    """
    checks.check_tensor("gating", gating, (None, None), checks.FLOATS)
    device = checks.tensor_device(gating)
    tokens, experts = gating.shape
    check_choice("scoring", scoring, SCORINGS)
    check_size("the number of experts", experts, MAX_EXPERTS)
    check_size("top_k", top_k, MAX_EXPERTS)
    check_size("groups", groups, experts)
    check_size("top_groups", top_groups, groups)
    if experts % groups:
        raise InputError(f"{groups} groups do not divide {experts} experts")
    if top_k > (choices := experts // groups * top_groups):
        raise InputError(
            f"top_k ({top_k}) is above the number of experts to choose from ({choices})"
        )
    if bias is not None:
        checks.check_tensor("bias", bias, (experts,), checks.FLOATS, gating)
        bias = bias.contiguous()
    weights = gating.new_empty((tokens, top_k), dtype=torch.float32)
    ids = gating.new_empty((tokens, top_k), dtype=torch.int32)
    if tokens:
        gating = checks.with_dense_rows(gating)
        with checks.on_device_of(gating):
            launch(
                route_tokens, cdiv(tokens, _TOKENS_PER_PROGRAM),
                gating, gating.stride(0), bias, weights, ids, tokens,
                E=experts, TOP_K=top_k, SOFTMAX=scoring == "softmax", RENORMALIZE=bool(renormalize),
                GROUPS=groups, TOP_GROUPS=top_groups, BLOCK_T=_TOKENS_PER_PROGRAM,
                BLOCK_E=power_of_two(experts), BLOCK_K=power_of_two(top_k),
                num_warps=_TOKENS_PER_PROGRAM, **checks.dependent_launch(device),
            )  # fmt: skip
    return weights, ids
