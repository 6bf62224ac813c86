"""Which values of a key a release knows.

Releases share tables and services, so a row may name a target, op, variant, dtype, activation or
origin that only a later release, or another package, gives a meaning. Such a row is kept and
passed on, but never used.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from moetune.errors import InputError
from moetune.ops import OPS
from moetune.spec import ACTIVATIONS, Entry, Key, Origin
from moetune.targets import Target, find_target
from moetune.weights import dtypes

_ENGINE_FOLDER = re.compile(r"(triton(_[0-9]+)+)?")  # all that an engine's row has for a variant
_broken_targets: set[str] = set()  # remembered, or each of their rows would try the import again


@dataclass(frozen=True)
class Vocabulary:
    """The values that some release knows."""

    targets: Collection[str]
    variants: Mapping[str, Collection[str]]  # of each op
    dtypes: Collection[str]
    activations: Collection[str]

    def knows(self, key: Key) -> bool:
        if key.target not in self.targets or key.activation not in self.activations:
            return False
        if is_engine_key(key):
            return bool(_ENGINE_FOLDER.fullmatch(key.variant))
        return key.dtype in self.dtypes and key.variant in self.variants.get(key.op, ())


# What the first release knows. Its clients refuse a whole table for one other target, activation or
# origin, and take a row of another variant for an ordinary one. Never add to these.
FIRST_RELEASE = Vocabulary(
    targets=("native", "vllm", "sglang"),
    variants={"experts": ("", "unordered"), "grouped_mm": ("gnk", "gkn")},
    dtypes=("bf16", "fp16", "fp8_block"),
    activations=tuple(
        function + gate
        for gate in ("", "_no_mul")
        for function in ("silu", "gelu", "gelu_tanh", "relu2")
    ),
)
_FIRST_RELEASE_ORIGINS = ("measured", "imported", "replayed")


def first_release_reads(entry: Entry) -> bool:
    return entry.origin in _FIRST_RELEASE_ORIGINS and FIRST_RELEASE.knows(entry.key)


def is_engine_key(key: Key) -> bool:
    """Whether it is from an engine's own table, whose words fill `op`, `dtype` and `variant`."""
    return key.hidden is None


def known_target(name: str) -> Target | None:
    """As `find_target`, but a target that fails to load is as good as unknown."""
    if name in _broken_targets:
        return None
    try:
        return find_target(name)
    except InputError:
        _broken_targets.add(name)
        return None


def is_known(key: Key, origin: Origin = Origin.MEASURED) -> bool:
    """Whether this installation knows each value. Together they may still name no problem."""
    if not origin.is_known or key.activation not in ACTIVATIONS or not known_target(key.target):
        return False
    if is_engine_key(key):
        return bool(_ENGINE_FOLDER.fullmatch(key.variant))
    # An empty variant is never a later release's word: where the op needs one, it is missing.
    return key.op in OPS and key.dtype in dtypes() and key.variant in ("", *OPS[key.op].variants)
