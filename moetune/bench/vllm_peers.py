"""vLLM's own functions as contenders. Importing this needs vLLM."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor

from moetune.bench.contest import Call, UnsupportedError
from moetune.ops import LayerInputs
from moetune.spec import Config, Shape
from moetune.targets.vllm import binding as target
from moetune.targets.vllm.package import PACKAGE

with PACKAGE.importing():
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts, get_moe_configs
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

_INVARIANCE_SWITCH = "VLLM_BATCH_INVARIANT"


def _check_shape(shape: Shape) -> None:
    if shape.weights.scaled and not shape.weights.activation_group:
        raise UnsupportedError(f"it is not set up for {shape.dtype}")
    target.check_shape(shape)


def experts_function(shape: Shape, inputs: LayerInputs) -> Call:
    """`fused_experts`, with the table that vLLM ships."""
    _check_shape(shape)
    return partial(
        fused_experts, inputs.hidden, inputs.w_up, inputs.w_down, inputs.topk_weights,
        inputs.topk_ids, activation=MoEActivation(shape.activation),
        global_num_experts=shape.experts * shape.ep_size, expert_map=inputs.expert_map,
        quant_config=target._quantization(shape, inputs),
    )  # fmt: skip


def experts_class(shape: Shape, config: Config | None, inputs: LayerInputs) -> Call:
    """`TritonExperts`, which vLLM serves with: as shipped, or with a row of ours."""
    _check_shape(shape)
    return target.bind(shape, inputs, config)


@contextmanager
def batch_invariance() -> Iterator[None]:
    """Turn vLLM's own switch on. It then serves with `TritonExperts`, and reads no table."""
    before = os.environ.get(_INVARIANCE_SWITCH)
    os.environ[_INVARIANCE_SWITCH] = "1"
    get_moe_configs.cache_clear()  # it remembers what it answered under the other setting
    try:
        yield
    finally:
        get_moe_configs.cache_clear()
        if before is None:
            del os.environ[_INVARIANCE_SWITCH]
        else:
            os.environ[_INVARIANCE_SWITCH] = before


def routed_layer(shape: Shape, inputs: LayerInputs, gating: Tensor) -> Tensor:
    weights, ids, _ = fused_topk(inputs.hidden, gating, shape.top_k, True)
    out: Tensor = experts_function(shape, replace(inputs, topk_weights=weights, topk_ids=ids))()
    return out


def permute(hidden: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, the experts' offsets and each route's row."""
    rows, _, offsets, position, _ = moe_permute(hidden, None, ids, experts)
    return rows, offsets, position
