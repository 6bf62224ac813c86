"""`moetune.Experts`: one layer's weights, in any format, as a module."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.call import check_up_weights, kernel_activation
from moetune.kernels.projection import Extras, checked_projection
from moetune.models.checkpoint import read_experts
from moetune.runtime import experts_operator
from moetune.runtime.config_text import config_text
from moetune.runtime.prepare import WARMED_TOKENS, token_counts, warm_up_like
from moetune.spec import MAX_EXPERTS, Value, check_choice, check_size, is_gated
from moetune.weights import BUILT_IN, WeightFormat, dtype_name, weight_format


class Experts(torch.nn.Module):
    """An expert layer's weights. It keeps those that it is given, with no copy.

    For a matrix of N rows and K columns, with g columns to a group:

    Args:
        dtype: The format, such as "bf16", "fp8_channel", "int4_g128" or "mxfp4".
        w_gate_up: [E, 2F, H], gate rows first; [E, F, H] if `activation` ends in `_no_mul`.
            4-bit values are uint8 [E, N, K / 2], the even column in the low nibble.
        w_down: [E, H, F].
        gate_up_scale, down_scale: fp32 [E, N] for fp8_channel, [E] for fp8_tensor, and one to a
            block for block FP8. [E, N, K / g] otherwise: floats for int4, E8M0 bytes for mxfp4,
            and e4m3 for nvfp4.
        gate_up_zero, down_zero: For int4: uint8 [E, N, K / g], one to a byte. 8 if absent.
        gate_up_bias, down_bias: [E, N]. The second is added before the routing weight.
        activation: As in `fused_experts`.
        limit: Likewise.
        gate_up_global_scale, down_global_scale: For nvfp4: fp32 [E], by which a matrix is
            multiplied. Like fp8_tensor's scale it may be [E, 2], for the gate and the up half.
    """

    w_gate_up: Tensor
    w_down: Tensor

    def __init__(
        self,
        dtype: str,
        w_gate_up: Tensor,
        w_down: Tensor,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        gate_up_zero: Tensor | None = None,
        down_zero: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        limit: float | None = None,
        *,
        gate_up_global_scale: Tensor | None = None,
        down_global_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        name = dtype_name(str(dtype).removeprefix("torch."))
        check_choice("dtype", name, [one.name for one in BUILT_IN])
        weights = weight_format(name)
        kernel_activation(activation, limit)
        up_extras = Extras(gate_up_zero, gate_up_global_scale, gate_up_bias)
        down_extras = Extras(down_zero, down_global_scale, down_bias)
        _check_values(weights, w_gate_up, w_down, is_gated(activation))
        checked_projection("gate_up", w_gate_up, gate_up_scale, up_extras, weights)
        checked_projection("down", w_down, down_scale, down_extras, weights)

        self.activation, self.limit = activation, limit
        # Floats say their own format, so they may be cast with the model that holds them.
        self._quantized_as = name if weights.scaled else None
        # The kernels take the weights with any strides, but would copy the rest in every call.
        rest = gate_up_scale, down_scale, *up_extras.tensors, *down_extras.tensors
        tensors = w_gate_up, w_down, *(None if one is None else one.contiguous() for one in rest)
        for buffer, tensor in zip(experts_operator.TENSORS, tensors, strict=True):
            self.register_buffer(buffer, tensor)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str,
        config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        activation: str | None = None,
        limit: float | None = None,
    ) -> Self:
        """The experts whose tensors' names begin with `prefix`, on those tensors' device.

        `prefix` is like "model.layers.3.mlp.experts". `config` is the model's config.json: its
        contents, its path or folder, or a hub id. `activation` and `limit` replace the config's.
        """
        return cls(**read_experts(tensors, prefix, config, activation, limit))

    @property
    def dtype(self) -> str:
        """The name of the weights' format."""
        return self._quantized_as or checks.FORMATS[self.w_down.dtype].name

    def forward(
        self,
        hidden: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None = None,
        scale: float = 1.0,
        out: Tensor | None = None,
        *,
        ep_size: int | None = None,
        config: Mapping[str, Value] | None = None,
    ) -> Tensor:
        """The arguments are those of `fused_experts`. Returns [T, H]."""
        return experts_operator.experts_into(
            out, hidden, topk_weights, topk_ids, *self._tensors(), self._quantized_as,
            self.activation, self.limit, False, expert_map, scale, ep_size, config_text(config),
        )  # fmt: skip

    @torch.no_grad()
    def warmup(
        self,
        top_k: int,
        tokens: int | Iterable[int] = range(1, WARMED_TOKENS + 1),
        *,
        hidden_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype = torch.float32,
        ids_dtype: torch.dtype = torch.int32,
        **options: Any,
    ) -> None:
        """As `moetune.warmup`. `options` are the keywords that the calls will have."""
        check_size("top_k", top_k, MAX_EXPERTS)
        weights = weight_format(self._quantized_as) if self._quantized_as else None
        usual = getattr(torch, weights.token_dtype) if weights else self.w_down.dtype
        w_gate_up, w_down, up_scale, down_scale, *extras = self._tensors()
        hidden = w_down.new_zeros((1, w_down.shape[1]), dtype=hidden_dtype or usual)
        routing = [w_down.new_zeros((1, top_k), dtype=one) for one in (weights_dtype, ids_dtype)]
        warm_up_like(
            token_counts(tokens), hidden, w_gate_up, w_down, *routing,
            w_gate_up_scale=up_scale, w_down_scale=down_scale, weights=weights,
            up_extras=Extras(*extras[:3]), down_extras=Extras(*extras[3:]),
            activation=self.activation, limit=self.limit, **options,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.dtype}, {len(self.w_down)} experts, {self.activation}"

    def _tensors(self) -> list[Any]:
        return [self._buffers[name] for name in experts_operator.TENSORS]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` and its like would widen FP8 values and round scales: these only move."""

        def move_only(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        super()._apply(move_only if self._quantized_as else fn, recurse)  # type: ignore[no-untyped-call]
        return self


def _check_values(weights: WeightFormat, w_gate_up: Tensor, w_down: Tensor, gated: bool) -> None:
    stored = getattr(torch, weights.storage_dtype)
    checks.check_tensor("w_down", w_down, (None, None, None), (stored,))
    check_size("the number of experts", len(w_down), MAX_EXPERTS)
    check_up_weights(w_gate_up, w_down, gated, weights.per_element)
