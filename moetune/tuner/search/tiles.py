"""One description of a GEMM's tile, to which every target's configs map."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moetune.spec import Config

Floats = NDArray[np.float64]

GEMMS = ("up", "down")
BARE = "bare"  # the one GEMM of grouped_mm: an up GEMM that neither gathers nor gates
_ALIASES = {
    "BLOCK_SIZE_M": "block_m",
    "BLOCK_SIZE_N": "block_n",
    "BLOCK_SIZE_K": "block_k",
    "GROUP_SIZE_M": "group",
    "num_stages": "stages",
    "num_warps": "warps",
    "USE_TMA": "tma",
}
# What a config that omits a field gets: Triton's defaults, and otherwise no feature switched on.
_ABSENT = {
    "block_m": 64, "block_n": 64, "block_k": 64, "stages": 3, "warps": 4, "group": 1, "splits": 1,
}  # fmt: skip


def combine(weights: Floats, rows: Floats) -> Floats:
    """`weights @ rows` on one thread: BLAS's threads stall while compilers fill every core."""
    combined: Floats = np.einsum("...i,ij->...j", weights, rows)
    return combined


@lru_cache(maxsize=1024)
def _split(field: str) -> tuple[str | None, str]:
    """The GEMM that a stored field belongs to, if only to one, and its generic name."""
    gemm, _, rest = field.partition("_")
    return (gemm, _ALIASES.get(rest, rest)) if gemm in GEMMS else (None, _ALIASES.get(field, field))


def kernel_fields(fields: Sequence[str]) -> list[tuple[str, ...]]:
    """Fields grouped by the kernel that they configure: a GEMM of their own, or the rest."""
    owners = [_split(field)[0] for field in fields]
    return [
        tuple(field for field, owner in zip(fields, owners, strict=True) if owner == kernel)
        for kernel in dict.fromkeys(owners)
    ]


class Tiles:
    """Choices for one group of `kernel_fields`, as columns of numbers."""

    def __init__(
        self, choices: Sequence[Config], fields: Sequence[str], bare: bool = False
    ) -> None:
        self.size = len(choices)
        self.columns: dict[str, Floats] = {}
        self._fields = tuple(fields)
        self._rows = np.array([_row(choice, self._fields) for choice in choices], dtype=float)
        for field, column in zip(fields, self._rows.T.copy(), strict=True):
            self.columns[_split(field)[1]] = column
        owners = {_split(field)[0] for field in fields if _split(field)[1] == "block_n"}
        # The GEMMs that these choices configure: none for a scheduler, both for an engine.
        layer = tuple(gemm for gemm in GEMMS if gemm in owners or None in owners)
        self.gemms = (BARE,) if bare else layer

    def matches(self, config: Config) -> NDArray[np.bool_]:
        """Which choices have this config's settings."""
        return np.asarray((self._rows == _row(config, self._fields)).all(axis=1))

    def __getitem__(self, name: str) -> Floats:
        found = self.columns.get(name)
        return np.full(self.size, float(_ABSENT.get(name, 0))) if found is None else found


@lru_cache(maxsize=16384)
def _row(choice: Config, fields: tuple[str, ...]) -> tuple[int, ...]:
    row = []
    for field in fields:
        name = _split(field)[1]
        value = choice.get(field, absent := _ABSENT.get(name, 0))
        # A size below one is in no legal config, but it may be in a file, and is a divisor.
        row.append(min(max(value, min(absent, 1)), 2**20) if isinstance(value, int) else absent)
    return tuple(row)
