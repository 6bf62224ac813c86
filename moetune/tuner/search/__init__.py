"""Which configs to measure next."""

from moetune.tuner.search.study import Known, Search, connect

__all__ = ["Known", "Search", "connect"]
