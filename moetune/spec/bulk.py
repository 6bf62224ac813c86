"""Speed for work on a hundred thousand rows at once."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

from moetune.spec import Config

_T = TypeVar("_T")


def once_per_config(function: Callable[[Config], _T]) -> Callable[[Config], _T]:
    """Cache by identity, since equal configs may differ in order, or have true for 1."""
    cached = lru_cache(maxsize=16384)(lambda _, config: function(config))
    return lambda config: cached(id(config), config)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and scanning them again and again makes a load worse than linear."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
