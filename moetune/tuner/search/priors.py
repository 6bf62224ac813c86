"""What is believed of a target's configs before any is measured: the cost model, corrected.

Priors hold the cost model's constants and the effects of pairs of settings that it misses. They
name no shape, device or token count.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from moetune.spec import Device, Shape
from moetune.tuner.search.cost import Constants, Cost, peak_rates, predict
from moetune.tuner.search.tiles import Floats, Tiles

DATA_DIR = Path(__file__).parents[2] / "data"
PRIORS_FILE = DATA_DIR / "priors.json"
SWEEPS_DIR = DATA_DIR / "sweeps"
REGIMES = ("always", "compute_bound", "shallow", "brief")


def family(target: str) -> str:
    """The target whose priors serve this one. SGLang's kernel descends from vLLM's."""
    return "vllm" if target == "sglang" else target


def regimes(tiles: Tiles, device: Device, shape: Shape, tokens: int) -> Floats:
    """How far a layer is in each of `REGIMES`, from 0 to 1."""
    flops_per_us, bytes_per_us = peak_rates(device, shape)
    routes = tokens * shape.top_k
    intensity = 2 * routes / shape.experts / shape.weight_itemsize * bytes_per_us / flops_per_us
    depths = [shape.hidden if gemm == "up" else shape.ffn for gemm in tiles.gemms] or [math.inf]
    shallow = sum(1 / (1 + (depth / 512) ** 2) for depth in depths) / len(depths)
    expert_bytes = shape.hidden * (shape.up_width + shape.ffn) * shape.weight_itemsize
    weights_us = min(routes, shape.experts) * expert_bytes / bytes_per_us
    return np.array([1, 1 - 1 / (1 + (intensity / 0.25) ** 2), shallow, 1 / (1 + weights_us / 50)])


def settings(tiles: Tiles) -> dict[str, Floats]:
    """For each setting among the choices, such as `stages=3`: 1 where a choice has it."""
    return {
        f"{name}={value:.0f}": (column == value).astype(float)
        for name, column in sorted(tiles.columns.items())
        for value in np.unique(column)
    }


@dataclass(frozen=True)
class Prior:
    """For one family of kernels. With no arguments it is the cost model alone."""

    constants: Constants = Constants()
    # "stages=3 warps=8" -> the change in log time, in each of REGIMES
    effects: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    @property
    def doubt(self) -> float:
        """How much larger the errors are than those of a fitted prior."""
        return 1.0 if self.effects else 2.0

    def predict(self, tiles: Tiles, device: Device, shape: Shape, tokens: int) -> Cost:
        cost = predict(tiles, device, shape, tokens, self.constants)
        present = settings(tiles)
        index = {name: i for i, name in enumerate(present)}
        table = np.zeros((len(index), len(index), len(REGIMES)))
        for pair, weights in self.effects.items():
            first, second = pair.split()
            if first in index and second in index:
                table[index[first], index[second]] = weights
        marks = np.array(list(present.values()))
        change = ((table @ regimes(tiles, device, shape, tokens)) @ marks * marks).sum(axis=0)
        return cost._replace(time_us=cost.time_us * np.exp(change))

    def to_dict(self) -> dict[str, Any]:
        return {"constants": asdict(self.constants), "effects": dict(self.effects)}


@cache
def shipped_prior(target: str) -> Prior:
    """The package's prior for a target; the cost model alone if none was fitted."""
    found = json.loads(PRIORS_FILE.read_text(encoding="utf-8"))["families"].get(family(target))
    if found is None:
        return Prior()
    effects = {pair: tuple(weights) for pair, weights in found["effects"].items()}
    return Prior(Constants(**found["constants"]), effects)
