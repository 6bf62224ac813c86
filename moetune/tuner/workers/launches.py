"""Hooks on Triton's launch path: a dry run that lists kernels, and their compilation elsewhere.

This is the only module that relies on Triton's internals. They are the same from 3.6 to 3.8.
"""

import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import reduce
from importlib import import_module
from typing import Any

import cloudpickle
import triton
from triton.runtime.jit import JITCallable, JITFunction

from moetune.tuner.workers.messages import Kernel


def _find_function(module: str, name: str) -> Any:
    found: Any = reduce(getattr, name.split("."), import_module(module))
    while not isinstance(found, JITCallable):
        found = found.fn  # beneath triton.heuristics and the like
    return found


def _restore_function(module: str, name: str, cache_key: str) -> Any:
    function = _find_function(module, name)
    # Triton 3.6's hash of a function depends on whether its callees were hashed before it, so two
    # processes can disagree. The measurer's hash is the one that will be looked up.
    if function.cache_key != cache_key:
        function.hash = cache_key
    return function


class _SourcePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, JITCallable):
            return super().reducer_override(value)
        place = value.fn.__module__, value.fn.__qualname__
        if _find_function(*place) is not value:
            raise pickle.PicklingError(f"{place} names another function")
        return _restore_function, (*place, value.cache_key)


def _pack(*source: Any) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _SourcePickler(buffer).dump(source)
    except Exception:
        return None  # such as a kernel defined inside a function; the measurer compiles it
    return buffer.getvalue()


class LaunchHooks:
    """Watches every Triton launch of this process, from its creation on."""

    def __init__(self, compiling: Callable[[], AbstractContextManager[None]]) -> None:
        """`compiling` is entered around each compilation or cache read that happens here."""
        self.misses = 0
        self._loaded: dict[int, str] = {}
        self._found: list[Kernel] | None = None
        run, do_compile = JITFunction.run, JITFunction._do_compile

        def hooked_run(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
            kernel = run(function, *args, warmup=warmup or self._found is not None, **kwargs)
            if self._found is not None and id(kernel) in self._loaded:
                self._found.append(Kernel(self._loaded[id(kernel)], None))
            return kernel

        def hooked_compile(function: Any, key: str, *args: Any) -> Any:
            name = hashlib.sha256(f"{function.cache_key}{key}".encode()).hexdigest()[:24]
            if self._found is None:
                with compiling():
                    kernel = do_compile(function, key, *args)
                self._loaded[id(kernel)] = name
                return kernel
            signature, device, constexprs, options, attrs, _ = args
            target = function.device_caches[device][2]
            source = _pack(function, target, signature, constexprs, attrs, vars(options))
            self._found.append(Kernel(name, source))
            return None

        def count_miss(*, cache_hit: bool, **_: Any) -> None:
            self.misses += not cache_hit

        JITFunction.run, JITFunction._do_compile = hooked_run, hooked_compile
        triton.knobs.compilation.listener = count_miss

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


class OfflineDriver:
    """Answers what Triton's compiler asks of a driver, with no GPU."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def build(source: bytes, smem_bytes: int) -> bool:
    """Compile a dry run's kernel into Triton's cache. True if it was there already."""
    function, target, signature, constexprs, attrs, options = pickle.loads(source)
    hits: list[bool] = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    triton.runtime.driver.set_active(OfflineDriver(target))
    function.create_binder()  # chooses between Triton's and Gluon's front end
    unit = function.ASTSource(function, signature, constexprs, attrs)
    kernel = triton.compile(unit, target=target, options=options)
    if kernel.metadata.shared > smem_bytes:
        raise triton.OutOfResources(kernel.metadata.shared, smem_bytes, "shared memory")
    # Before 3.8, each signature has a launcher that gcc builds. The measurer would build it too.
    launchers = sys.modules.get("triton.backends.nvidia.driver")
    if target.backend == "cuda" and launchers and hasattr(launchers, "make_launcher"):
        with suppress(Exception):
            launchers.CudaLauncher(unit, kernel.metadata)
    return all(hits)
