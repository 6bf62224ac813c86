"""The "moetune" implementation of the experts interface of Hugging Face transformers."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor

import moetune
from moetune.errors import InputError
from moetune.spec import FP8_BLOCK

# By the name of the class or function that a model holds as `act_fn`.
_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "silu": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}
_SUPPORTED_FLAGS = ("has_gate", "has_bias", "is_transposed")
_USUAL_FLAGS: dict[str, bool] = {}
_LAYOUTS = {
    "is_concatenated": "interleaved gate and up rows",
    "has_post_expert_norm": "a norm after each expert",
}


def register(interface: Any, decorator: Callable[..., Any]) -> None:
    """Join an experts interface. `decorator` is transformers' `use_experts_implementation`."""
    # Its flags are read here so that a layout which a later release adds is refused, not ignored.
    for flag, parameter in signature(decorator).parameters.items():
        if isinstance(parameter.default, bool) and flag not in _SUPPORTED_FLAGS:
            _USUAL_FLAGS[flag] = parameter.default
    interface.register("moetune", experts_forward)


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run an experts module on its own parameters, which are neither copied nor repacked."""
    is_gpt_oss = _is_gpt_oss(self)
    if unsupported := _unsupported_features(self, is_gpt_oss):
        raise InputError(
            f"moetune cannot run {type(self).__name__}, which has {', '.join(unsupported)}: "
            'load this model with experts_implementation="grouped_mm"'
        )
    gated = getattr(self, "has_gate", True)
    up = "gate_up_proj" if gated else "up_proj"
    w_up, w_down = getattr(self, up), self.down_proj
    quantized = _is_quantized(self)
    # Under autocast a norm hands fp32 to 16-bit weights. FP8 weights take either 16-bit type.
    dtype = hidden_states.dtype
    hidden = hidden_states if quantized or dtype == w_down.dtype else hidden_states.to(w_down.dtype)
    if getattr(self, "is_transposed", False):
        w_up, w_down = w_up.mT, w_down.mT
    if is_gpt_oss:
        activation, limit = "swiglu_oai", float(self.limit)
    else:
        activation, limit = _ACTIVATIONS[_activation_name(self)] + "_no_mul" * (not gated), None
    up_scale = getattr(self, f"{up}_scale_inv") if quantized else None
    down_scale = self.down_proj_scale_inv if quantized else None
    if getattr(self, "has_bias", False):
        # Not at the top: this module is loaded with transformers, and the kernels only when used.
        from moetune.runtime.experts_operator import experts

        out = experts(
            hidden, top_k_weights, top_k_index, w_up, w_down, up_scale, down_scale,
            None, None, getattr(self, f"{up}_bias"), None, None, self.down_proj_bias,
            None, activation, limit, is_gpt_oss, None, 1.0, None, None,
        )  # fmt: skip
    else:
        out = moetune.fused_experts(
            hidden, w_up, w_down, top_k_weights, top_k_index,
            activation=activation, w_gate_up_scale=up_scale, w_down_scale=down_scale,
        )  # fmt: skip
    # Autocast also runs fp32 weights in 16 bits, and the result is then of that type.
    return out if out.dtype == dtype else out.to(dtype)


def _is_gpt_oss(experts: Any) -> bool:
    """Whether it has gpt-oss's gate, which reads interleaved rows, and so that model's biases."""
    return (
        type(experts)._apply_gate.__module__ == "transformers.models.gpt_oss.modeling_gpt_oss"
        and "_apply_gate" not in experts.__dict__
        and experts.has_bias
        and experts.alpha == 1.702
    )


def _is_quantized(experts: Any) -> bool:
    return "down_proj_scale_inv" in experts._parameters


def _activation_name(experts: Any) -> str:
    act_fn = experts.act_fn
    return type(act_fn).__name__ if isinstance(act_fn, torch.nn.Module) else str(act_fn.__name__)


def _has_own_gate(experts: Any) -> bool:
    if "_apply_gate" in experts.__dict__:
        return True
    gate = type(experts)._apply_gate
    # The FP8 class has one gate function for all models, which its attributes steer.
    if _is_quantized(experts):
        return not gate.__module__.startswith("transformers.integrations.")
    return bool(gate.__name__ != "_default_apply_gate")


def _unsupported_features(experts: Any, is_gpt_oss: bool) -> list[str]:
    found = [
        _LAYOUTS.get(flag, f"{flag}={not usual}")
        for flag, usual in _USUAL_FLAGS.items()
        if getattr(experts, flag, usual) != usual and not (is_gpt_oss and flag == "is_concatenated")
    ]
    if is_gpt_oss:
        return found
    if _has_own_gate(experts):
        found.append("a gate function of its own")
    elif _activation_name(experts) not in _ACTIVATIONS:
        found.append(f"the activation {_activation_name(experts)}")
    if _is_quantized(experts):
        found += _unsupported_fp8_features(experts)
    return found


def _unsupported_fp8_features(experts: Any) -> list[str]:
    found = []
    if getattr(experts, "is_transposed", False):
        found.append("transposed FP8 weights")
    if experts.down_proj.dtype != torch.float8_e4m3fn:
        found.append(f"weights packed as {experts.down_proj.dtype}")
    if tuple(experts.block_size or ()) != (FP8_BLOCK, FP8_BLOCK):
        found.append(f"the FP8 block size {experts.block_size}")
    if experts.down_proj_scale_inv.dtype != torch.float32:
        found.append(f"scales in {experts.down_proj_scale_inv.dtype}")
    if experts.activation_scheme != "dynamic":
        found.append(f"{experts.activation_scheme} activation scales")
    for name in ("swiglu_alpha", "swiglu_limit", "limit", "gate_softcap"):
        if getattr(experts, name, None) is not None:
            found.append(f"a gate with {name}")
    return found
