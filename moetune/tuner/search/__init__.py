"""Which configs to measure next."""

from moetune.tuner.search.stored_winners import Known
from moetune.tuner.search.study import Search, connect

__all__ = ["Known", "Search", "connect"]
