"""A kernel's compilation as bytes, so that another process can build it into Triton's cache."""

import io
import pickle
from functools import reduce
from importlib import import_module
from typing import Any

import cloudpickle

from moetune.kernels import triton_api
from moetune.kernels.triton_api import Compilation


def _find_function(module: str, name: str) -> Any:
    found: Any = reduce(getattr, name.split("."), import_module(module))
    while not triton_api.is_device_function(found):
        found = found.fn  # beneath triton.heuristics and the like
    return found


def _restore_function(module: str, name: str, source_hash: str) -> Any:
    function = _find_function(module, name)
    # Triton 3.6's hash of a function depends on whether its callees were hashed before it, so two
    # processes can disagree. The sender's hash is the one that will be looked up.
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


def pack(compilation: Compilation) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _SourcePickler(buffer).dump(compilation)
    except Exception:
        return None  # such as a kernel defined inside a function; whoever launches it compiles it
    return buffer.getvalue()


def build(source: bytes, smem_bytes: int) -> bool:
    """Compile a packed kernel into Triton's cache. True if it was there already."""
    hits: list[bool] = []
    triton_api.on_cache_lookup(hits.append)
    triton_api.compile_offline(pickle.loads(source), smem_bytes)
    return all(hits)
