"""Routing profiles: which experts the tokens of a measured layer go to."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moetune.errors import InputError
from moetune.formats.expert_ids import read_expert_ids
from moetune.spec import Shape

MAX_SKEW = 8.0
_CHUNK_SCORES = 2**22

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Routing:
    """Uniform, Zipf-skewed or recorded routing."""

    name: str = "uniform"  # as stored with a result
    skew: float = 0.0
    path: str | None = None
    recorded: Ids | None = field(default=None, compare=False, repr=False)  # [tokens, top_k]

    def draw(self, shape: Shape, tokens: int, seed: int, index: int) -> Ids:
        """The expert ids [T, top_k] of one call. Equal arguments give equal ids.

        On one of several expert-parallel ranks, a route to another rank has the id -1.
        """
        rng = np.random.default_rng([seed, tokens, index])
        ids = self._draw_all_ranks(shape, tokens, rng)
        ids[ids >= shape.experts] = -1
        if ids.max() < 0:  # a call with no work would check nothing, and no rank waits for it
            ids[0, 0] = rng.integers(shape.experts)
        return ids

    def _draw_all_ranks(self, shape: Shape, tokens: int, rng: np.random.Generator) -> Ids:
        if self.recorded is not None:
            # Consecutive tokens keep the recording's bursts.
            length = len(self.recorded)
            start = int(rng.integers(max(1, length - tokens + 1)))
            return self.recorded[(start + np.arange(tokens)) % length]
        experts = shape.experts * shape.ep_size
        popularity = (rng.permutation(experts) + 1.0) ** -self.skew
        step = max(1, _CHUNK_SCORES // experts)
        ids = np.empty((tokens, shape.top_k), np.int32)
        for start in range(0, tokens, step):
            rows = ids[start : start + step]
            # The first k of an exponential race are a weighted sample without replacement.
            arrivals = rng.exponential(size=(len(rows), experts)) / popularity
            rows[:] = np.argpartition(arrivals, shape.top_k - 1)[:, : shape.top_k]
        return ids

    def group_sizes(self, shape: Shape, rows: int, seed: int, index: int) -> NDArray[np.intp]:
        """The rows of each group in one call of a bare GEMM. Uniform groups are equal."""
        if self.recorded is None and not self.skew:
            return np.diff(np.arange(shape.experts + 1) * rows // shape.experts)
        return np.bincount(self.draw(shape, rows, seed, index).ravel(), minlength=shape.experts)


def parse_routing(text: str, shape: Shape) -> Routing:
    """Read `uniform`, `zipf`, `zipf:EXPONENT` or the path of a file of expert ids."""
    kind, colon, argument = text.partition(":")
    if text.lower() == "uniform":
        return Routing()
    if kind.lower() == "zipf":
        try:
            skew = float(argument) if colon else 1.0
        except ValueError:
            skew = math.nan
        if not 0 <= skew <= MAX_SKEW:
            raise InputError(f"a Zipf exponent must be from 0 to {MAX_SKEW:g}, not {argument!r}")
        return Routing(f"zipf:{skew:g}", skew) if skew else Routing()
    try:
        exists = Path(text).is_file()
    except OSError:
        exists = False
    if not exists:
        raise InputError(
            f"routing must be uniform, zipf, zipf:EXPONENT or a file of expert ids, not {text!r}"
        )
    ids = read_expert_ids(Path(text), shape)
    digest = hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()[:12]
    return Routing(f"recorded:{digest}", path=str(Path(text).resolve()), recorded=ids)
