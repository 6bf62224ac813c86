"""A layer as gpt-oss has it: with biases and its clamped gate, and starting from the logits."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moetune.bench.contest import Call
from moetune.kernels import layer, topk
from moetune.kernels.projection import Extras
from moetune.ops import LayerInputs, reference
from moetune.spec import Config, Shape
from moetune.tuner.workers.workload import Workload

ACTIVATION = "swiglu_oai"
_UP_BIAS_STD = 2.0  # so that some values reach the clamp at 7
_UNCHOSEN_LOGIT = -16.0


@dataclass(frozen=True, kw_only=True)
class GptOssInputs(LayerInputs):
    """`topk_weights` and `topk_ids` are what the logits should give. No contender is told them."""

    up_bias: Tensor
    down_bias: Tensor
    logits: Tensor


def workload_like(shape: Shape, plain: Workload) -> Workload:
    """The same weights, tokens and routes."""
    hidden = plain.calls[0].hidden
    generator = torch.Generator(hidden.device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=hidden.dtype, device=hidden.device)
    up_bias = normal(shape.experts, shape.up_width) * _UP_BIAS_STD
    down_bias = normal(shape.experts, shape.hidden)
    calls = []
    for call in plain.calls:
        logits = _logits_choosing(call, shape.experts)
        weights, ids = reference.fused_topk(logits, shape.top_k, renormalize=True)
        fields = vars(call) | {"topk_weights": weights, "topk_ids": ids}
        calls.append(GptOssInputs(**fields, up_bias=up_bias, down_bias=down_bias, logits=logits))
    x = calls[-1]
    expected = reference.fused_experts(
        x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids, activation=ACTIVATION,
        w_up_scale=x.w_up_scale, w_down_scale=x.w_down_scale, weights=shape.weights,
        up_bias=up_bias, down_bias=down_bias,
    )  # fmt: skip
    return replace(plain, calls=calls, expected=expected)


def _logits_choosing(call: LayerInputs, experts: int) -> Tensor:
    """Random 16-bit logits would tie for the last place, and each router breaks ties its way."""
    unchosen = _UNCHOSEN_LOGIT - torch.arange(experts + 1, device=call.hidden.device)
    logits = unchosen.repeat(len(call.hidden), 1)
    columns = call.topk_ids.long() % (experts + 1)  # a recording's padding goes to a spare one
    logits.scatter_(1, columns, call.topk_weights.log().clamp_min(_UNCHOSEN_LOGIT / 2))
    return logits[:, :experts].to(call.hidden.dtype).contiguous()


def bind(shape: Shape, x: GptOssInputs, config: Config) -> Call:
    """Our layer, from the logits on."""

    def call() -> Tensor:
        router = topk.checked_router(x.logits, shape.top_k, renormalize=True)
        return layer.fused_experts(
            x.hidden, x.w_up, x.w_down, *router.new_routes(), config,
            router=router, activation=ACTIVATION,
            w_up_scale=x.w_up_scale, w_down_scale=x.w_down_scale, weights=shape.weights,
            up_extras=Extras(bias=x.up_bias), down_extras=Extras(bias=x.down_bias),
        )  # fmt: skip

    return call
