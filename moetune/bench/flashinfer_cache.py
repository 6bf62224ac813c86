"""Keeps FlashInfer's SM90 MoE kernels on disk. Importing this needs FlashInfer.

FlashInfer compiles some thirty of them in each process, one after another, at seconds apiece. On
disk, they can be compiled side by side, and once.
"""

import hashlib
import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from cutlass import cute  # type: ignore[import-not-found]
from flashinfer.jit.cute_dsl_core import cute_dsl_cache_disabled

from moetune.spec import settings
from moetune.spec.versions import installed_version

_DICTIONARIES = {
    "sm90_contiguous_gather_grouped_gemm_act_fusion": "_gather_kernel_cache",
    "sm90_contiguous_grouped_gemm_finalize_fusion": "_finalize_kernel_cache",
}


class _Kernels:
    """Takes the place of one of FlashInfer's dictionaries of compiled kernels."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._loaded: dict[object, Any] = {}
        self._modules: list[object] = []  # a kernel's code lives as long as its module

    def get(self, key: object) -> Any:
        if key not in self._loaded and (file := path_for((self._kind, key), ".o")).exists():
            self._modules.append(cute.runtime.load_module(str(file), enable_tvm_ffi=True))
            self._loaded[key] = getattr(self._modules[-1], file.stem)
        return self._loaded.get(key)

    def __setitem__(self, key: object, kernel: Any) -> None:
        self._loaded[key] = kernel
        file = path_for((self._kind, key), ".o")
        unfinished = file.with_suffix(f".{os.getpid()}")
        kernel.export_to_c(str(unfinished), function_name=file.stem)
        unfinished.replace(file)


@cache
def install() -> bool:
    """Whether kernels are now kept. FlashInfer's own switch for its disk cache says no."""
    if cute_dsl_cache_disabled():
        return False
    for module, name in _DICTIONARIES.items():
        setattr(import_module(f"flashinfer.fused_moe.cute_dsl.{module}"), name, _Kernels(name))
    return True


def path_for(key: object, suffix: str) -> Path:
    """The file for this key, under these versions of the libraries. Its stem is a C name."""
    digest = hashlib.sha256(repr((key, _versions())).encode()).hexdigest()
    folder = settings.cache_dir() / "flashinfer"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"kernel_{digest[:24]}{suffix}"


@cache
def _versions() -> tuple[str | None, ...]:
    packages = ("flashinfer-python", "nvidia-cutlass-dsl", "apache-tvm-ffi")
    return torch.version.cuda, *map(installed_version, packages)
