"""A dry run that lists the kernels of a call, and their compilation in another process."""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from importlib import import_module
from typing import Any

import cloudpickle

from moetune.kernels import triton_api
from moetune.kernels.triton_api import Compilation
from moetune.tuner.workers.messages import Kernel


def _find_function(module: str, name: str) -> Any:
    found: Any = reduce(getattr, name.split("."), import_module(module))
    while not triton_api.is_device_function(found):
        found = found.fn  # beneath triton.heuristics and the like
    return found


def _restore_function(module: str, name: str, source_hash: str) -> Any:
    function = _find_function(module, name)
    # Triton 3.6's hash of a function depends on whether its callees were hashed before it, so two
    # processes can disagree. The measurer's hash is the one that will be looked up.
    triton_api.set_source_hash(function, source_hash)
    return function


class _SourcePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not triton_api.is_device_function(value):
            return super().reducer_override(value)
        place = value.fn.__module__, value.fn.__qualname__
        if _find_function(*place) is not value:
            raise pickle.PicklingError(f"{place} names another function")
        return _restore_function, (*place, triton_api.source_hash(value))


def _pack(compilation: Compilation) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _SourcePickler(buffer).dump(compilation)
    except Exception:
        return None  # such as a kernel defined inside a function; the measurer compiles it
    return buffer.getvalue()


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
            self._found.append(Kernel(name, _pack(compilation)))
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


def build(source: bytes, smem_bytes: int) -> bool:
    """Compile a dry run's kernel into Triton's cache. True if it was there already."""
    hits: list[bool] = []
    triton_api.on_cache_lookup(hits.append)
    triton_api.compile_offline(pickle.loads(source), smem_bytes)
    return all(hits)
