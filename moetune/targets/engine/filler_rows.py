"""Filler rows give a table's untuned ranges what the engine would have used without it.

Engines take the nearest row however far away it is, so a file with only tuned rows would also
decide every batch size that was never measured.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise

from moetune.spec import DEFAULT_TOKENS, MAX_TOKENS, Config
from moetune.targets.engine.table import nearest_key

Choice = Callable[[int], Config]


def keys_with_fillers(
    tuned: Iterable[int], choices: Iterable[Choice], known: Iterable[int]
) -> list[int]:
    """The ascending keys of a table that leaves each of `choices` as it is away from `tuned`.

    `known` are the keys of the engine's own tables. With a row from each choice at every untuned
    key, a batch either takes a tuned row, within a factor of two of where that was measured, or
    gets just what it got before.
    """
    tuned = set(tuned)
    keys = {*tuned, *DEFAULT_TOKENS, *known}
    for tokens in tuned:
        # A row at three times its tokens takes over from twice its tokens on.
        if not any(tokens < key <= 3 * tokens for key in keys):
            keys.add(3 * tokens)
    probes = sorted({*keys, MAX_TOKENS})
    # The batch sizes on either side of each point where a choice changes.
    edges = [
        (choice, edge)
        for choice in map(cache, choices)
        for low, high in pairwise(probes)
        for step in _steps(choice, low, high)
        for edge in (step, step + 1)
    ]
    while True:  # give a row of its own to each edge whose nearest filler row is not its choice
        ordered = dict.fromkeys(sorted(keys))
        nearest = ((choice, edge, nearest_key(ordered, edge)) for choice, edge in edges)
        wrong = {
            edge
            for choice, edge, key in nearest
            if key not in tuned and choice(key) != choice(edge)
        }
        if not wrong:
            return list(ordered)
        keys |= wrong


def _steps(choice: Choice, low: int, high: int) -> Iterator[int]:
    """Each token count in [low, high) after which the choice changes, by bisection."""
    if choice(low) == choice(high):
        return
    if high == low + 1:
        yield low
        return
    middle = (low + high) // 2
    yield from _steps(choice, low, middle)
    yield from _steps(choice, middle, high)
