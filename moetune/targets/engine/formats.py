"""How the engines' Triton kernels take each weight format."""

from moetune.spec import Shape
from moetune.weights import (
    CHANNEL_FP8,
    CHANNEL_INT8,
    CHANNEL_INT8_A16,
    GROUP_INT8,
    INT4,
    TENSOR_FP8,
)

# The formats that have a kernel of their own, `fused_moe_kernel_gptq_awq`.
_GROUPED = {weights.name: weights for weights in (*INT4, *GROUP_INT8)}
# The flag that selects each quantised format in both kernels, less its `use_`.
_SCHEMES = {
    TENSOR_FP8.name: "fp8_w8a8",
    CHANNEL_FP8.name: "fp8_w8a8",
    CHANNEL_INT8.name: "int8_w8a8",
    CHANNEL_INT8_A16.name: "int8_w8a16",
    **{name: f"int{weights.bits}_w{weights.bits}a16" for name, weights in _GROUPED.items()},
}


def scheme(shape: Shape) -> str | None:
    """The engines' word for the types of the weights and the activations; None for 16 bits."""
    return "fp8_w8a8" if shape.weights.activation_group else _SCHEMES.get(shape.dtype)


def is_fp8(shape: Shape) -> bool:
    return scheme(shape) == "fp8_w8a8"


def group_size(dtype: str) -> int | None:
    """The columns that share a scale, for integers that are widened group by group."""
    block = _GROUPED[dtype].scale_block if dtype in _GROUPED else None
    return block[1] if block else None


def in_halved_groups(dtype: str) -> str | None:
    """The same integers in groups of half the size, if the kernel takes those."""
    group = group_size(dtype)
    halved = dtype.replace(f"_g{group}", f"_g{group // 2}") if group else None
    return halved if halved in _GROUPED else None


def scales_each_token(shape: Shape) -> bool:
    """Whether each token has a scale, as each row of the weights does: `per_channel_quant`."""
    return shape.dtype in (CHANNEL_FP8.name, CHANNEL_INT8.name)
