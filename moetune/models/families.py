"""What the engines' model classes do to an expert layer, although no field of its config says so.

A family is matched against `Model.family`, from its start.
"""

# The experts' activation, whatever the config says of the other layers'.
FIXED_ACTIVATIONS = {
    "ergo": "relu2",
    "gemma4|diffusiongemma": "gelu_tanh",
    "grok": "gelu",
    "gptoss": "clamped SwiGLU",
    "ernie55": "situ",
    "nemotronshortcut": "relu2",
}
# Their config class has a default that differs from SiLU.
DEFAULT_ACTIVATIONS = {"nemotronh": "relu2", "nomicbert": "gelu"}
UNGATED = "ergo|nemotronh|nemotronshortcut|nomicbert"
# How `swiglu_limit` is meant.
SWIGLU_OAI = "gptoss"
CLAMPED_SILU = "deepseekv4"
# Their checkpoints' gate and up rows alternate.
INTERLEAVED = "gptoss"
# Their width counts the gate's rows and the up rows together.
DOUBLED_WIDTH = "zaya"
# Their experts have 4 bits unless `expert_dtype` says otherwise.
FP4_BY_DEFAULT = "deepseekv4"
