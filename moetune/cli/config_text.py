"""A config on one line: every field, or briefly."""

from collections import defaultdict
from collections.abc import Mapping

_TILE = ("block_m", "block_n", "block_k")
_PARTS = ("sched", "up", "down")


def whole_text(config: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def brief_text(config: Mapping[str, object]) -> str:
    """Each GEMM's tile and what kind of kernel runs it, as in "up 64x128x64 tma"."""
    parts: dict[str, dict[str, object]] = defaultdict(dict)
    for name, value in config.items():
        part, _, field = name.partition("_")
        parts[part][field] = value
    gemms = {part: fields for part, fields in parts.items() if fields.keys() >= set(_TILE)}
    if not gemms or not parts.keys() <= set(_PARTS):
        return whole_text(config)
    return ", ".join(f"{part} {_gemm_text(fields)}" for part, fields in gemms.items())


def _gemm_text(fields: Mapping[str, object]) -> str:
    tile = "x".join(str(fields[name]) for name in _TILE)
    # The specialized kernel always loads through TMA, and is always persistent.
    kinds = ("specialized",) if fields.get("specialized") else ("tma", "persistent")
    words = [name for name in (*kinds, "swap", "scatter") if fields.get(name)]
    if fields.get("splits", 1) != 1:
        words.append(f"splits={fields['splits']}")
    return " ".join([tile, *words])
