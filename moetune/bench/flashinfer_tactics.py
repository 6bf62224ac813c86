"""Searches FlashInfer's tactics: a row tile, and a choice for each of the two GEMMs."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

Tactic = tuple[int, Any, Any]


def fastest(tactics: Sequence[Tactic], time: Callable[[list[Tactic]], Sequence[float]]) -> Tactic:
    """The GEMMs run one after the other, so each is searched alone, for each tile."""

    def best(candidates: list[Tactic]) -> Tactic:
        times = time(candidates)
        return candidates[times.index(min(times))]

    finalists = []
    for group in _by_tile(tactics):
        _, up, _ = best([tactic for tactic in group if tactic[2] == group[0][2]])
        finalists += [tactic for tactic in group if tactic[1] == up]
    return best(finalists)


def covering(tactics: Sequence[Tactic]) -> list[Tactic]:
    """Few tactics that between them use every choice for each GEMM."""
    chosen = []
    for group in _by_tile(tactics):
        tile, any_up, any_down = group[0]
        ups, downs = (dict.fromkeys(tactic[part] for tactic in group) for part in (1, 2))
        chosen += [(tile, up or any_up, down or any_down) for up, down in zip_longest(ups, downs)]
    return chosen


def _by_tile(tactics: Sequence[Tactic]) -> list[list[Tactic]]:
    tiles = dict.fromkeys(tactic[0] for tactic in tactics)
    return [[tactic for tactic in tactics if tactic[0] == tile] for tile in tiles]
