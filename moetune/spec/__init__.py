"""The plain frozen values that every layer shares.

T is the number of tokens before top-k expansion, E the experts on this rank, H their input width
and F their width on this rank.
"""

from moetune.spec.checks import (
    MAX_EXPERTS,
    MAX_NAME_LENGTH,
    MAX_TOKENS,
    MAX_WIDTH,
    NO_BREAK_SPACE,
    check_choice,
    check_name,
    check_size,
    check_top_k,
)
from moetune.spec.config import Config, Value
from moetune.spec.devices import Device, device_id
from moetune.spec.evidence import Entry, Origin, Run, Status, Toolchain, Trial
from moetune.spec.key import Key
from moetune.spec.shape import (
    ACTIVATIONS,
    BACKWARD_VARIANTS,
    CLAMPED_SWIGLUS,
    DEFAULT_TOKENS,
    EXPERTS,
    EXPERTS_BACKWARD,
    GROUPED_MM,
    LAYER_VARIANTS,
    LAYOUTS,
    MAX_EP_SIZE,
    UNORDERED,
    BackwardShape,
    GemmShape,
    RankShape,
    Shape,
    UnorderedShape,
    is_gated,
    layer_variant,
    rank_share,
)
from moetune.weights.fp8_block import FP8_BLOCK

# What ships with moetune. The registries in `weights`, `ops` and `targets` may hold more.
DTYPES = ("bf16", "fp16", "fp8_block")
OPS = (EXPERTS, GROUPED_MM, EXPERTS_BACKWARD)
TARGETS = ("native", "vllm", "sglang")

__all__ = [
    "ACTIVATIONS",
    "BACKWARD_VARIANTS",
    "CLAMPED_SWIGLUS",
    "DEFAULT_TOKENS",
    "DTYPES",
    "EXPERTS",
    "EXPERTS_BACKWARD",
    "FP8_BLOCK",
    "GROUPED_MM",
    "LAYER_VARIANTS",
    "LAYOUTS",
    "MAX_EP_SIZE",
    "MAX_EXPERTS",
    "MAX_NAME_LENGTH",
    "MAX_TOKENS",
    "MAX_WIDTH",
    "NO_BREAK_SPACE",
    "OPS",
    "TARGETS",
    "UNORDERED",
    "BackwardShape",
    "Config",
    "Device",
    "Entry",
    "GemmShape",
    "Key",
    "Origin",
    "RankShape",
    "Run",
    "Shape",
    "Status",
    "Toolchain",
    "Trial",
    "UnorderedShape",
    "Value",
    "check_choice",
    "check_name",
    "check_size",
    "check_top_k",
    "device_id",
    "is_gated",
    "layer_variant",
    "rank_share",
]
