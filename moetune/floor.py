"""The physical floor of a layer or a GEMM: the time that its FLOPs or bytes alone would take."""

from moetune.spec import GROUPED_MM, Shape

# A time below this share of the floor is not believed. The margin is for bytes that stay in cache.
FLOOR_MARGIN = 0.8


def layer_flops(shape: Shape, tokens: int) -> int:
    return 2 * tokens * shape.top_k * shape.expert_weights


def layer_bytes(shape: Shape, tokens: int, active_experts: float) -> float:
    """The active experts' weights, the input and the output, each moved once."""
    expert_bytes = shape.expert_weights * shape.weight_itemsize
    return active_experts * expert_bytes + 2 * tokens * (shape.hidden + shape.out_width)


def expected_active_experts(shape: Shape, tokens: int) -> float:
    """How many experts get a row under uniform routing, which gives a GEMM equal groups."""
    if shape.op == GROUPED_MM:
        return min(shape.experts, tokens)
    return shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)


def floor_us(
    shape: Shape,
    tokens: int,
    tflops: float,
    bandwidth_gbs: float,
    active_experts: float | None = None,
) -> float:
    """The floor at the given 16-bit and memory rates; uniform routing unless told otherwise."""
    if active_experts is None:
        active_experts = expected_active_experts(shape, tokens)
    compute_us = layer_flops(shape, tokens) / (tflops * 1e6 * 2 / shape.weight_itemsize)
    return max(compute_us, layer_bytes(shape, tokens, active_experts) / (bandwidth_gbs * 1e3))
