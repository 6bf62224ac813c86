"""The "moetune" implementation of the experts interface of Hugging Face transformers."""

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


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run an experts module on its own parameters, which are neither copied nor repacked."""
    if unsupported := _unsupported_features(self):
        raise InputError(
            f"moetune cannot run {type(self).__name__}, which has {' and '.join(unsupported)}: "
            'load this model with experts_implementation="grouped_mm"'
        )
    up = "gate_up_proj" if self.has_gate else "up_proj"
    w_up, w_down = getattr(self, up), self.down_proj
    quantized = _is_quantized(self)
    # Under autocast a norm hands fp32 to 16-bit weights. FP8 weights take either 16-bit type.
    dtype = hidden_states.dtype
    cast = not quantized and dtype != w_down.dtype
    out = moetune.fused_experts(
        hidden_states.to(w_down.dtype) if cast else hidden_states,
        w_up,
        w_down,
        top_k_weights,
        top_k_index,
        activation=_ACTIVATIONS[_activation_name(self)] + ("" if self.has_gate else "_no_mul"),
        w_gate_up_scale=getattr(self, f"{up}_scale_inv") if quantized else None,
        w_down_scale=self.down_proj_scale_inv if quantized else None,
    )
    return out.to(dtype) if cast else out


def _is_quantized(experts: Any) -> bool:
    return "down_proj_scale_inv" in experts._parameters


def _activation_name(experts: Any) -> str:
    act_fn = experts.act_fn
    return type(act_fn).__name__ if isinstance(act_fn, torch.nn.Module) else str(act_fn.__name__)


def _unsupported_features(experts: Any) -> list[str]:
    found = []
    if experts.has_bias:
        found.append("biases")
    if experts.is_transposed:
        found.append("transposed weights")
    if not experts.is_concatenated:
        found.append("interleaved gate and up rows")
    # The FP8 class has one gate function for all models, which its attributes steer.
    own_gate = type(experts)._apply_gate.__name__ != "_default_apply_gate"
    if experts.has_gate and own_gate and not _is_quantized(experts):
        found.append("a gate function of its own")
    elif _activation_name(experts) not in _ACTIVATIONS:
        found.append(f"the activation {_activation_name(experts)}")
    if _is_quantized(experts):
        found += _unsupported_fp8_features(experts)
    return found


def _unsupported_fp8_features(experts: Any) -> list[str]:
    found = []
    if experts.down_proj.dtype != torch.float8_e4m3fn:
        found.append(f"weights packed as {experts.down_proj.dtype}")
    if tuple(experts.block_size or ()) != (FP8_BLOCK, FP8_BLOCK):
        found.append(f"the FP8 block size {experts.block_size}")
    if experts.down_proj_scale_inv.dtype != torch.float32:
        found.append(f"scales in {experts.down_proj_scale_inv.dtype}")
    if experts.activation_scheme != "dynamic":
        found.append(f"{experts.activation_scheme} activation scales")
    if experts.swiglu_alpha is not None or experts.swiglu_limit is not None:
        found.append("a clamped gate")
    return found
