"""Every use of Triton's private and experimental API, and every difference between its releases.

Nothing here imports torch, and Gluon is imported only on request, so that the portable kernels
outlive a change in it.
"""

import copy
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable, JITFunction

from moetune.spec.versions import release

NEWEST_TESTED = (3, 9)
IS_TESTED = release(triton.__version__)[:2] <= NEWEST_TESTED
INTERPRETED: bool = knobs.runtime.interpret
HOPPER = GPUTarget("cuda", 90, 32)
_TRIAL_LIMIT_S = 600


# The interpreter


def _allow_runtime_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _keep_masks_boolean() -> None:
    """A scalar comparison has its operands' type once it is broadcast. 3.9 refuses such masks."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def boolean_splat(builder: Any, result_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, triton.language.int1)
        return splat(builder, result_type, scalar)

    InterpreterBuilder.create_splat = boolean_splat


def _patch_language_once_a_launch() -> None:
    """Triton patches its language again at every call of a device function, which is slow."""
    from triton.runtime import interpreter

    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_for: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched_for:
            return None
        patched_for.add(function.__module__)
        return patch_language(function)

    def run_afresh(*args: Any, **kwargs: Any) -> Any:
        patched_for.clear()  # the last launch undid its patches
        return run_grid(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh


def _find_maxima_with_numpy() -> None:
    """Triton reduces by any function but its own one element at a time, and FP8 uses `larger`."""
    from triton.runtime.interpreter import ReduceOps

    init = ReduceOps.__init__

    def init_with_own_maximum(reduction: Any, axis: Any, combine: Any, *more: Any) -> None:
        if (combine.fn.__module__, combine.fn.__name__) == ("moetune.kernels.jit.common", "larger"):
            combine = triton.language.standard._elementwise_max
        init(reduction, axis, combine, *more)

    ReduceOps.__init__ = init_with_own_maximum


if INTERPRETED and IS_TESTED:
    _find_maxima_with_numpy()
    _allow_runtime_loop_bounds()
    _patch_language_once_a_launch()
if INTERPRETED:
    _keep_masks_boolean()


# Gluon, the language of the Hopper kernel


def _renamed(owner: Any, new_name: str, old_name: str) -> Any:
    return getattr(owner, new_name, None) or getattr(owner, old_name)


@cache
def _gluon_names() -> dict[str, Any]:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return {
        "gluon": gluon,
        "gl": gl,
        "GluonDescriptor": TensorDescriptor,
        "mbarrier": hopper.mbarrier,
        "fence_async_shared": hopper.fence_async_shared,
        "warpgroup_mma": hopper.warpgroup_mma,
        "warpgroup_mma_wait": hopper.warpgroup_mma_wait,
        "arrive_after_loads": hopper.async_copy.mbarrier_arrive,
        "async_load": _renamed(hopper.async_copy, "async_load", "async_copy_global_to_shared"),
        "tma_load": _renamed(hopper.tma, "async_load", "async_copy_global_to_shared"),
        "tma_store": _renamed(hopper.tma, "async_store", "async_copy_shared_to_global"),
        "tma_store_wait": hopper.tma.store_wait,
        "reinterpret": _renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret"),
        "sync_warps": _renamed(gl, "barrier", "thread_barrier"),
    }


def __getattr__(name: str) -> Any:
    """Lets the Hopper kernel's files import the names of `_gluon_names` from this module."""
    if name.startswith("_") or name not in _gluon_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _gluon_names()[name]


@cache
def hopper_kernel(itemsize: int, scaled: bool = False) -> tuple[Any, Any, int]:
    """The specialized kernel, the maker of its descriptors, and the most rows in a block of `a`."""
    from moetune.kernels.jit.ring import ROW_BYTES, SHARE, UNIT
    from moetune.kernels.jit.specialized import specialized_gemm

    names = _gluon_names()
    layout = names["gl"].NVMMASharedLayout(ROW_BYTES.value, 8 * itemsize, rank=2)
    rows = SHARE if scaled else UNIT
    return specialized_gemm, partial(names["GluonDescriptor"], layout=layout), rows.value


@cache
def merged_kernel() -> Any:
    """The Hopper kernel that runs both GEMMs. It takes the specialized kernel's descriptors."""
    from moetune.kernels.jit.merged import merged_gemms

    return merged_gemms


@cache
def clustered_kernel() -> tuple[Any, Any, Any]:
    """The Hopper kernel for clusters, and the makers of descriptors of its rows and its weights."""
    from moetune.kernels.jit.clustered import clustered_gemm

    names = _gluon_names()
    halved, whole = (
        partial(
            names["GluonDescriptor"],
            layout=names["gl"].NVMMASharedLayout(128, 16, rank=2, cga_layout=[second_starts]),
        )
        for second_starts in ([1, 0], [0, 0])
    )
    return clustered_gemm, halved, whole


@cache
def _swizzled(rank: int) -> Any:
    return _gluon_names()["gl"].NVMMASharedLayout(128, 16, rank=rank)


def hopper_descriptor(tensor: Any, shape: Any, strides: Any, block: list[int]) -> Any:
    """A descriptor of 16-bit values, for the Hopper kernels of training."""
    return _gluon_names()["GluonDescriptor"](tensor, shape, strides, block, _swizzled(len(block)))


@cache
def widening_kernel(row_bytes: int) -> tuple[Any, Any]:
    """The Hopper kernel for 4-bit weights, and the maker of descriptors of their words."""
    from moetune.kernels.jit.widening import widening_gemm

    names = _gluon_names()
    layout = names["gl"].NVMMASharedLayout(row_bytes, 32, rank=2)
    return widening_gemm, partial(names["GluonDescriptor"], layout=layout)


@cache
def widening_down_kernel() -> Any:
    """The direct down kernel for 4-bit weights."""
    from moetune.kernels.jit.direct_widening import widening_down

    return widening_down


def _why_trial_fails() -> str | None:
    """Compiles in a child process, because a compiler that fails may abort."""
    command = [sys.executable, "-P", "-m", "moetune.kernels.hopper_trial"]
    settings = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, env=settings, capture_output=True, text=True, timeout=_TRIAL_LIMIT_S
    )
    if done.returncode == 0:
        return None
    return done.stdout.strip() or f"its compiler ended with status {done.returncode}"


@cache
def why_no_hopper() -> str | None:
    """Why this Triton cannot build the specialized kernel. Only an untested one is tried out."""
    try:
        hopper_kernel(2)
        merged_kernel()
        widening_kernel(128)
        widening_down_kernel()
        cause = None if IS_TESTED else _why_trial_fails()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    if cause is None:
        return None
    return (
        f"Triton {triton.__version__} cannot build moetune's Hopper kernel, "
        f"so the slower portable one runs in its place ({cause})"
    )


@cache
def can_build_hopper() -> bool:
    """Whether the specialized kernel can run under this Triton. Warns once if it cannot."""
    if INTERPRETED:  # the interpreter runs no Gluon
        return False
    if reason := why_no_hopper():
        warnings.warn(reason, RuntimeWarning, stacklevel=2)
    return reason is None


# Launching


def launches_unhooked(kernel: object) -> bool:
    """Whether launching this kernel runs a binary: no interpreter, and no `hook_launches`."""
    return isinstance(kernel, JITFunction) and JITFunction.run.__module__ == JITFunction.__module__


def share_across_token_counts(kernel: Any) -> None:
    """Stop an engine's kernel from compiling again when 16 does or does not divide a batch's size.

    The kernel only compares row numbers with these two arguments, so the compiler has no use for
    that hint: its PTX is the same with and without. Call this before the kernel's first launch.
    """
    for parameter in getattr(kernel, "params", ()):  # an interpreted kernel has none
        if parameter.name in ("EM", "num_valid_tokens"):
            parameter.do_not_specialize_on_alignment = True


# Compiling in one process what another will launch


class Compilation(NamedTuple):
    """All that Triton needs in order to build one binary."""

    function: Any
    target: Any
    signature: Any
    constexprs: Any
    attrs: Any
    options: dict[str, Any]


def _describe(function: Any, key: str, *args: Any) -> tuple[str, Compilation]:
    """From the arguments of `_do_compile`: a text that identifies the binary, and its inputs."""
    signature, device, constexprs, options, attrs, _ = args
    target = function.device_caches[device][2]
    compilation = Compilation(function, target, signature, constexprs, attrs, vars(options))
    return f"{function.cache_key}{key}", compilation


def missing_binary(kernel: Any, *arguments: Any, **named: Any) -> dict[str, Compilation]:
    """What this launch would have to build, by its identity. Empty if it is loaded already."""
    found: list[tuple[str, Compilation]] = []
    # The copy shares the kernel's binaries, and other threads go on launching the original.
    twin = copy.copy(kernel)
    twin._do_compile = lambda *args: found.append(_describe(kernel, *args))
    twin.run(*arguments, grid=(1,), warmup=True, **named)
    return dict(found)


def load_onto_gpu(binary: Any) -> None:
    """Do now what a binary's first launch would do. Raises if it needs too much of the GPU."""
    binary._init_handles()


def hook_launches(
    on_launch: Callable[[Callable[[bool], Any]], Any],
    on_compile: Callable[[str, Compilation, Callable[[], Any]], Any],
) -> None:
    """Pass every launch of this process through two hooks, which return the binary or None.

    Args:
        on_launch: gets the launch as a function of whether to stop short of running the binary.
        on_compile: for a binary that is not loaded, gets a text that identifies it, what it is
            built from, and the function that builds it.
    """
    run, do_compile = JITFunction.run, JITFunction._do_compile

    def hooked_run(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return on_launch(lambda dry: run(function, *args, warmup=warmup or dry, **kwargs))

    def hooked_compile(function: Any, key: str, *args: Any) -> Any:
        build = partial(do_compile, function, key, *args)
        return on_compile(*_describe(function, key, *args), build)

    JITFunction.run, JITFunction._do_compile = hooked_run, hooked_compile


def on_cache_lookup(listener: Callable[[bool], object]) -> None:
    """Tell `listener`, and no earlier one, whether each binary was in Triton's cache on disk."""
    knobs.compilation.listener = lambda *, cache_hit, **_: listener(cache_hit)


def is_device_function(value: object) -> bool:
    return isinstance(value, JITCallable)


def source_hash(function: Any) -> str:
    """Triton's hash of a device function and its callees."""
    return str(function.cache_key)


def set_source_hash(function: Any, wanted: str) -> None:
    if function.cache_key != wanted:
        function.hash = wanted


class OfflineDriver:
    """Answers what Triton's compiler asks of a driver, with no GPU."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def activate(self) -> None:
        triton.runtime.driver.set_active(self)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_offline(compilation: Compilation, smem_bytes: int) -> None:
    """Build a binary into Triton's cache. Raises if it needs more shared memory than this."""
    function, target, signature, constexprs, attrs, options = compilation
    OfflineDriver(target).activate()
    function.create_binder()  # chooses between Triton's and Gluon's front end
    unit = function.ASTSource(function, signature, constexprs, attrs)
    binary = triton.compile(unit, target=target, options=options)
    if binary.metadata.shared > smem_bytes:
        raise triton.OutOfResources(binary.metadata.shared, smem_bytes, "shared memory")
    # Before 3.8, each signature has a launcher that gcc builds. The measurer would build it too.
    launchers = sys.modules.get("triton.backends.nvidia.driver")
    if target.backend == "cuda" and launchers and hasattr(launchers, "make_launcher"):
        with suppress(Exception):
            launchers.CudaLauncher(unit, binary.metadata)


def build_driver_stub() -> None:
    """Have gcc build Triton's link to the CUDA driver now, and not at the first launch."""
    with suppress(Exception):  # on ROCm, or with no driver
        from triton.backends.nvidia.driver import CudaUtils

        CudaUtils()


def hash_installation() -> None:
    """Have Triton hash its own files now, and not at the first compilation."""
    triton_key()
