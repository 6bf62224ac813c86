"""A dry run that lists the kernels of a call, so that other processes can compile them."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from moetune.kernels import triton_api
from moetune.kernels.packing import pack
from moetune.kernels.triton_api import Compilation
from moetune.tuner.workers.messages import Kernel


class LaunchHooks:
    """Watches every Triton launch of this process, from its creation on."""

    def __init__(self, compiling: Callable[[], AbstractContextManager[None]]) -> None:
        """`compiling` is entered around each compilation or cache read that happens here."""
        self.misses = 0
        self._compiling = compiling
        self._loaded: dict[int, str] = {}
        self._found: list[Kernel] | None = None
        triton_api.hook_launches(self._launch, self._compile)
        triton_api.on_cache_lookup(self._count_miss)

    def _launch(self, launch: Callable[[bool], Any]) -> Any:
        binary = launch(self._found is not None)
        if self._found is not None and id(binary) in self._loaded:
            self._found.append(Kernel(self._loaded[id(binary)], None))
        return binary

    def _compile(self, identity: str, compilation: Compilation, build: Callable[[], Any]) -> Any:
        name = hashlib.sha256(identity.encode()).hexdigest()[:24]
        if self._found is not None:
            self._found.append(Kernel(name, pack(compilation)))
            return None
        with self._compiling():
            binary = build()
        self._loaded[id(binary)] = name
        return binary

    def _count_miss(self, cache_hit: bool) -> None:
        self.misses += not cache_hit

    @property
    def loaded_count(self) -> int:
        return len(self._loaded)

    @contextmanager
    def dry_run(self) -> Iterator[list[Kernel]]:
        """Within this, Triton kernels are listed and neither compiled nor launched."""
        self._found = []
        try:
            yield self._found
        finally:
            self._found = None
