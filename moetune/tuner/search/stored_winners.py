"""The stored winners of similar layers, which the model sampler tries early."""

import heapq
import math
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from moetune.errors import InputError
from moetune.spec import Config, Key, device_id
from moetune.targets import Target, find_target
from moetune.targets.engine.table_name import engine_word
from moetune.tuner.search.columns import Floats
from moetune.tuner.search.part import Part
from moetune.weights import dtypes, weight_format

Known = tuple[Key, Config, float | None]  # a winner and its latency; None if it was imported

_WINNERS = 3
_MAX_DISTANCE = 3.0


def nearest_winners(key: Key, target: Target, known: Iterable[Known]) -> list[tuple[Config, float]]:
    """The configs that won on the most similar layers, each with a weight from 0 to 1."""
    priors = target.tile_features and target.tile_features.priors
    alike = {name for name in dtypes() if _storage(name) == _storage(key.dtype)}
    alike |= set(map(engine_word, alike))  # under which their imported tables are stored
    variants = target.ops.get(key.op, ())
    priors_of = cache(_priors_of)
    distances: dict[Config, float] = {}
    for other, config, latency_us in known:
        if other.dtype in alike and other.op == key.op and priors_of(other.target) == priors:
            distance = _distance(key, other, variants) + 0.3 * (latency_us is None)
            if distance < distances.get(config, _MAX_DISTANCE):
                distances[config] = distance
    nearest = heapq.nsmallest(_WINNERS, distances, key=distances.__getitem__)
    return [(config, 1 - distances[config] / _MAX_DISTANCE) for config in nearest]


def _storage(dtype: str) -> object:
    """Formats that agree in this, as bf16 and fp16 do, suit the same tiles."""
    weights = weight_format(dtype)
    return weights.bits, weights.scale_block, weights.activation_group


def _priors_of(target_name: str) -> str | None:
    try:
        target = find_target(target_name)
    except InputError:  # another package's broken target must not stop this one's run
        return None
    return target.tile_features.priors if target and target.tile_features else None


def _distance(a: Key, b: Key, variants: Sequence[str]) -> float:
    """Rows per expert decide the tile, more than the matrices' sizes or the GPU do."""
    top_k = (b.top_k or 1) / a.top_k if a.top_k and b.top_k else 1
    distance = abs(math.log2(top_k * b.tokens * a.experts / (a.tokens * b.experts)))
    if distance >= _MAX_DISTANCE:
        return distance
    distance += 0.3 * abs(math.log2(b.experts / a.experts)) + 0.5 * abs(math.log2(b.ffn / a.ffn))
    distance += 0.5 * abs(math.log2(b.hidden / a.hidden)) if a.hidden and b.hidden else 0.4
    others = (a.target != b.target) + (a.routing != b.routing) + (a.activation != b.activation)
    # An engine's rows use the variant for where their file came from, which changes no tile.
    others += a.variant != b.variant and b.variant in variants
    return distance + 0.8 * (device_id(a.device) != device_id(b.device)) + 0.2 * others


def winner_hints(part: Part, winners: Sequence[tuple[Config, float]]) -> Floats:
    """Changes to the prior that move winners to the front, and their likes a little way."""
    hints = np.zeros(len(part.choices))
    for config, weight in winners:
        if (i := part.find(config)) is not None:
            nearby = -0.5 * weight * float(part.error.min()) * part.likeness(i)
            nearby[i] += 3 * nearby[i] - weight * (part.log_us[i] - part.log_us.min())
            hints = np.minimum(hints, nearby)
    return hints
