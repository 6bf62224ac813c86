"""Routing: from gating logits to each token's experts and their weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.jit.topk import route_tokens
from moetune.kernels.launcher import launch
from moetune.spec import MAX_EXPERTS, Device, check_choice, check_size
from moetune.spec.sizes import cdiv, power_of_two

SCORINGS = ("softmax", "sigmoid")
_TOKENS_PER_PROGRAM = 4  # one warp each
_MOST_PLAIN_CHOICES = 512  # each thread of the direct kernel holds a 32nd of them in registers


class Router(NamedTuple):
    """The arguments of `fused_topk`, checked."""

    gating: Tensor  # each row contiguous
    top_k: int
    softmax: bool
    renormalize: bool
    bias: Tensor | None
    groups: int
    top_groups: int
    padding: Tensor | None = None  # bool [T]: tokens whose results nobody reads, and may be skipped

    @property
    def is_plain(self) -> bool:
        """Whether the choice is just the largest of a few logits, which any program can repeat."""
        unbiased = self.softmax and self.bias is None and self.top_groups == self.groups
        return unbiased and self.gating.shape[1] <= _MOST_PLAIN_CHOICES

    def new_routes(self) -> tuple[Tensor, Tensor]:
        """Room for the weights and the ids."""
        gating, size = self.gating, (self.gating.shape[0], self.top_k)
        weights = gating.new_empty(size, dtype=torch.float32)
        return weights, gating.new_empty(size, dtype=torch.int32)


def checked_router(
    gating: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    padding: Tensor | None = None,
) -> Router:
    checks.check_tensor("gating", gating, (None, None), checks.FLOATS)
    checks.tensor_device(gating)
    experts = gating.shape[1]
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
    if padding is not None:
        checks.check_tensor("padding", padding, gating.shape[:1], (torch.bool,), gating)
        padding = padding.contiguous()
    return Router(
        checks.with_dense_rows(gating), top_k, scoring == "softmax", bool(renormalize),
        bias, groups, top_groups, padding,
    )  # fmt: skip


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
    router = checked_router(gating, top_k, scoring, renormalize, bias, groups, top_groups)
    weights, ids = router.new_routes()
    if len(gating):
        with checks.on_device_of(gating):
            launch_topk(router, weights, ids, checks.tensor_device(gating))
    return weights, ids


def launch_topk(router: Router, weights: Tensor, ids: Tensor, device: Device) -> None:
    gating, (tokens, experts) = router.gating, router.gating.shape
    launch(
        route_tokens, cdiv(tokens, _TOKENS_PER_PROGRAM),
        gating, gating.stride(0), router.bias, weights, ids, tokens,
        E=experts, TOP_K=router.top_k, SOFTMAX=router.softmax, RENORMALIZE=router.renormalize,
        GROUPS=router.groups, TOP_GROUPS=router.top_groups, BLOCK_T=_TOKENS_PER_PROGRAM,
        BLOCK_E=power_of_two(experts), BLOCK_K=power_of_two(router.top_k),
        num_warps=_TOKENS_PER_PROGRAM, **checks.dependent_launch(device),
    )  # fmt: skip
