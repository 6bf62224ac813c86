"""One call of SGLang's Triton MoE layer, and what its arguments mean."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.weights import (
    BF16,
    BLOCK64_FP8,
    BLOCK_FP8,
    CHANNEL_FP8,
    FP16,
    INT4,
    MXFP4,
    TENSOR_FP8,
    WeightFormat,
)

_GATED = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"}
_UNGATED = {"silu": "silu_no_mul", "gelu": "gelu_no_mul", "relu2": "relu2_no_mul"}
_OAI_ALPHA = 1.702
_INT4: dict[tuple[int, ...], WeightFormat] = {(0, one.group): one for one in INT4}
_DENSE = {torch.bfloat16: BF16, torch.float16: FP16}
# By the sides of the two GEMMs' blocks of scales. Where tensor parallelism cuts through a block,
# SGLang narrows it along F alone: to 64 x 128 in the up weights, and 128 x 64 in the down weights.
_BLOCK_FP8: dict[tuple[int, ...], WeightFormat] = {
    (128, 128, 128, 128): BLOCK_FP8,
    (64, 128, 128, 64): BLOCK64_FP8,
    (64, 64, 64, 64): BLOCK64_FP8,
}


class ExpertsCall(NamedTuple):
    """The parameters of `fused_experts_impl`, in its order and with its defaults."""

    hidden_states: Tensor
    w1: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor  # local to this rank, with -1 for other ranks' experts and for padding
    b1: Tensor | None = None
    b2: Tensor | None = None
    inplace: bool = False
    activation: str = "silu"
    is_gated: bool = True
    apply_router_weight_on_input: bool = False
    use_fp8_w8a8: bool = False
    use_int8_w8a8: bool = False
    use_int8_w8a16: bool = False
    use_int4_w4a16: bool = False
    per_channel_quant: bool = False
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w1_zp: Tensor | None = None
    w2_zp: Tensor | None = None
    a1_scale: Tensor | None = None
    a2_scale: Tensor | None = None
    block_shape: list[int] | None = None
    no_combine: bool = False
    routed_scaling_factor: float | None = None
    gemm1_alpha: float | None = None
    gemm1_limit: float | None = None
    filter_expert: bool = True  # whether other ranks may hold some of the experts
    swiglu_limit: float | None = None
    gate_up_interleaved: bool = True  # counts only beside gemm1_alpha
    a1_q: Tensor | None = None
    fuse_swiglu_interleaved: bool = False
    defer_sum: bool = False
    no_combine_keep_router_weight: bool = False  # counts only beside no_combine
    w2_block_shape: list[int] | None = None

    def activation_name(self) -> str | None:
        """moetune's name for the activation, if it has one. Limits and alpha are not part of it."""
        return (_GATED if self.is_gated else _UNGATED).get(self.activation)

    def activation_and_limit(self) -> tuple[str, float | None] | None:
        """All of the activation as our kernels take it, if they have it."""
        name = self.activation_name()
        if self.gemm1_alpha is None and self.gemm1_limit is None:
            if name is None or (self.swiglu_limit is not None and name != "silu"):
                return None
            return name, self.swiglu_limit
        # With these two, SGLang's "silu" is gpt-oss's function or Step's.
        ours = {None: "swiglu_step", _OAI_ALPHA: "swiglu_oai"}.get(self.gemm1_alpha)
        if name != "silu" or not ours or not self.gemm1_limit or self.swiglu_limit is not None:
            return None
        return ours, self.gemm1_limit

    def rows_alternate(self) -> bool:
        """Whether each gate row lies beside its up row. MXFP4's were reordered as they loaded."""
        stored_so = self.gemm1_alpha is not None and self.gate_up_interleaved
        return stored_so and self.weight_format() is not MXFP4

    def weight_format(self) -> WeightFormat | None:
        """The format in which moetune would run the weights, if it has one."""
        dense = _DENSE.get(self.hidden_states.dtype)
        if self.use_int8_w8a8 or self.use_int8_w8a16 or dense is None:
            return None
        if self.use_int4_w4a16:
            return _INT4.get(tuple(self.block_shape or ()))
        if self.use_fp8_w8a8:
            return self._fp8_format()
        # SGLang has no flag for MXFP4 here. Only our own `mxfp4.apply` sends such bytes.
        if self.w2_scale is not None and self.w2.dtype == self.w2_scale.dtype == torch.uint8:
            return MXFP4
        return dense if self.w2.dtype == self.hidden_states.dtype else None

    def _fp8_format(self) -> WeightFormat | None:
        if self.block_shape is not None:
            blocks = (*self.block_shape, *self.down_block_shape())
            return None if self.per_channel_quant else _BLOCK_FP8.get(blocks)
        if self.per_channel_quant:
            return CHANNEL_FP8
        # We would read a second column as the up half's scale, and SGLang would not.
        return TENSOR_FP8 if self.w1_scale is not None and self.w1_scale.ndim == 1 else None

    def down_block_shape(self) -> list[int]:
        return self.w2_block_shape or self.block_shape or []

    def describe_format(self) -> str:
        """The weights' format in SGLang's terms, for one that moetune does not have."""
        flags = [name for name in self._fields if name.startswith("use_") and getattr(self, name)]
        if not flags:
            return f"{self.w2.dtype} with {self.hidden_states.dtype} tokens".replace("torch.", "")
        if self.block_shape:
            scales = f"in blocks of {self.block_shape} and {self.down_block_shape()}"
        else:
            scales = "per channel" if self.per_channel_quant else "per tensor"
        return f"{flags[0].removeprefix('use_')} scaled {scales}"

    def describe_activation(self) -> str:
        modifiers = ("gemm1_alpha", "gemm1_limit", "swiglu_limit")
        given = [f"{name}={value}" for name in modifiers if (value := getattr(self, name))]
        return " ".join(["gated" if self.is_gated else "ungated", self.activation, *given])
