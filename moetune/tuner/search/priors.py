"""What is believed of a target's configs before any is measured: the cost model, corrected.

Priors hold the cost model's constants and the effects of pairs of settings that it misses. They
name no shape, GPU model or token count.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from moetune.errors import InputError
from moetune.files.text import read_json, write_atomic
from moetune.spec import Device, Shape
from moetune.targets.tiles import Gemm
from moetune.tuner.search.columns import Floats, KernelColumns, combine
from moetune.tuner.search.cost import Constants, Cost, peak_rates, predict

_DATA_DIR = Path(__file__).parents[2] / "data"
PRIORS_FILE = _DATA_DIR / "priors.json"
SWEEPS_DIR = _DATA_DIR / "sweeps"
REGIMES = ("always", "compute_bound", "shallow", "brief")
_FOREIGN_EFFECT = 0.5  # how much of an effect is believed on a platform that no sweep covers


def platform(device: Device, shape: Shape) -> str:
    """Kernels compile to much the same code within one of these."""
    return f"{device.arch} {shape.weights.bits}-bit"


def regimes(tiles: KernelColumns, device: Device, shape: Shape, tokens: int) -> Floats:
    """How far a layer is in each of `REGIMES`, from 0 to 1."""
    flops_per_us, bytes_per_us = peak_rates(device, shape)
    routes = shape.local_routes(tokens)
    intensity = 2 * routes / shape.experts / shape.weight_itemsize * bytes_per_us / flops_per_us
    depths = [shape.ffn if gemm == Gemm.DOWN else shape.hidden for gemm in tiles.gemms]
    shallow = sum(1 / (1 + (depth / 512) ** 2) / len(depths) for depth in depths)
    expert_bytes = shape.expert_weights * shape.weight_itemsize
    weights_us = min(routes, shape.experts) * expert_bytes / bytes_per_us
    return np.array([1, 1 - 1 / (1 + (intensity / 0.25) ** 2), shallow, 1 / (1 + weights_us / 50)])


def settings(tiles: KernelColumns, shape: Shape) -> dict[str, Floats]:
    """For each setting among the choices, such as `stages=3`: 1 where a choice has it."""
    columns = dict(tiles.settings)
    if "block_k" in columns:
        columns["k_bytes"] = columns.pop("block_k") * shape.weight_itemsize
    if len(tiles.gemms) == 1:  # the up GEMM gathers its rows, so a setting may serve it less well
        columns["gathers"] = np.full(tiles.size, float(tiles.gemms == (Gemm.UP,)))
    return {
        f"{name}={value:.0f}": (column == value).astype(float)
        for name, column in sorted(columns.items())
        for value in np.unique(column)
    }


@dataclass(frozen=True)
class Prior:
    """For one family of kernels. With no arguments it is the cost model alone."""

    constants: Constants = field(default_factory=Constants)
    # "stages=3 warps=8" -> the change in log time, in each of REGIMES
    effects: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    fitted_on: tuple[str, ...] = ()  # platforms

    def covers(self, device: Device, shape: Shape) -> bool:
        return platform(device, shape) in self.fitted_on

    def predict(self, tiles: KernelColumns, device: Device, shape: Shape, tokens: int) -> Cost:
        cost = predict(tiles, device, shape, tokens, self.constants)
        present = settings(tiles, shape)
        index = {name: i for i, name in enumerate(present)}
        table = np.zeros((len(index), len(index), len(REGIMES)))
        for pair, weights in self.effects.items():
            first, second = pair.split()
            if first in index and second in index:
                table[index[first], index[second]] = weights
        marks = np.array(list(present.values())).reshape(len(index), tiles.size)
        change = (combine(table @ regimes(tiles, device, shape, tokens), marks) * marks).sum(axis=0)
        belief = 1 if self.covers(device, shape) else _FOREIGN_EFFECT
        return cost._replace(time_us=cost.time_us * np.exp(belief * change))


@cache
def shipped_prior(name: str) -> Prior:
    """The package's prior for this `TileFeatures.priors`, or else the cost model alone."""
    found = read_json(PRIORS_FILE)["targets"].get(name)
    if found is None:
        return Prior()
    effects = {pair: tuple(weights) for pair, weights in found["effects"].items()}
    return Prior(Constants(**found["constants"]), effects, tuple(found["fitted_on"]))


def write_priors(priors: Mapping[str, Prior], path: Path) -> None:
    document = {"regimes": REGIMES, "targets": {name: asdict(p) for name, p in priors.items()}}
    text = json.dumps(document, indent=1, allow_nan=False)
    # One line for each effect keeps a refit's diff readable.
    write_atomic(path, re.sub(r"\[[^]]*\]", lambda m: " ".join(m[0].split()), text) + "\n")


def sweep_files(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the sweeps in the folders named, each once."""
    files: list[Path] = []
    for path in paths:
        found = [*path.rglob("*.csv"), *path.rglob("*.csv.gz")] if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no .csv or .csv.gz file")
        files += sorted(found)
    return list(dict.fromkeys(file.resolve() for file in files))
