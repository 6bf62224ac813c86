"""What vLLM's activations are called here. Its name does not say all: options can change it."""

import math
from typing import Any

from moetune.integrations.vllm.refusal import UnsupportedLayerError
from moetune.spec import ACTIVATIONS, CLAMPED_SWIGLUS

GPT_OSS = "swigluoai"  # its gate and up rows alternate
# vLLM counts "relu2" as gated, but only its ungated form has one meaning in all its kernels.
_SAME_NAME = frozenset(ACTIVATIONS) - {"relu2"}
_PLAIN, _OAI = (1.0, 0.0), (1.702, 1.0)  # alpha and beta


def our_activation(name: str, options: Any) -> tuple[str, float | None]:
    """Our name and limit for vLLM's name and its `ApplyMoEActivationConfig`."""
    limit, constants = options.clamp_limit, (options.alpha, options.beta)
    ours = _our_name(name, constants)
    if options.activation_situ_beta is not None or options.activation_situ_linear_beta is not None:
        raise UnsupportedLayerError(f"its {name} activation has an alpha or a beta")
    if name == GPT_OSS:
        # Some of vLLM's kernels have this limit built in, and others read the option.
        fits = limit in (None, CLAMPED_SWIGLUS[ours])
    elif limit is None:
        fits = name != "swigluoai_uninterleave"
    else:
        fits = (ours == "silu" or ours in CLAMPED_SWIGLUS) and 0 < limit < math.inf
    if not fits:
        raise UnsupportedLayerError(f"its {name} activation is clamped at {limit}")
    return ours, limit


def _our_name(name: str, constants: tuple[float, float]) -> str:
    if name in _SAME_NAME:
        meanings = {_PLAIN: name}
    elif name == GPT_OSS:
        meanings = {_PLAIN: "swiglu_oai", _OAI: "swiglu_oai"}  # left unset, they are built in
    elif name == "swigluoai_uninterleave":
        meanings = {_PLAIN: "silu", _OAI: "swiglu_oai"}
    elif name == "swiglustep":
        meanings = {_PLAIN: "swiglu_step"}
    else:
        raise UnsupportedLayerError(f"moetune has no {name} activation")
    if constants not in meanings:
        raise UnsupportedLayerError(f"its {name} activation has an alpha or a beta")
    return meanings[constants]
