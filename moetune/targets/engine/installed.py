"""The engine that is installed beside moetune, found without importing it."""

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import util
from pathlib import Path

from moetune.errors import InputError
from moetune.spec.bulk import collector_paused
from moetune.spec.versions import installed_version
from moetune.targets.engine.names import ENGINES, folder_version, version_folder
from moetune.targets.native.revision import source_revision

# The releases whose kernels and loaders moetune was written against. Later ones are tried.
OLDEST = {"vllm": (0, 35), "sglang": (1, 0)}
_KERNEL_FILES = {
    "vllm": "model_executor/layers/fused_moe/fused_moe.py",
    "sglang": "kernels/ops/moe/fused_moe_triton_kernels.py",
}


def require_engine(engine: str) -> str:
    """The installed engine's version; InputError if there is none, or it is too old."""
    title = ENGINES[engine].title
    oldest = _oldest(engine)
    version = installed_version(engine)
    if version is None:
        raise InputError(
            f"{title} is not installed: to tune its kernel, install moetune in the environment "
            f"that serves with {title} {oldest} or newer"
        )
    release = tuple(int(part) for part in re.findall(r"[0-9]+", version)[:2])
    # A build from a checkout without tags calls itself 0.0.0.dev or 0.1.dev, whatever its age.
    untagged = release <= (0, 1) and "dev" in version
    if release < OLDEST[engine] and not untagged:
        raise InputError(f"{title} {version} is not supported: tuning needs {oldest} or newer")
    return version


@contextmanager
def importing(engine: str) -> Iterator[None]:
    """Around imports of the engine: whatever goes wrong in them becomes one InputError."""
    version, title = require_engine(engine), ENGINES[engine].title
    try:
        # vLLM's log goes for good to whatever is stdout now, which must hold only our report.
        # Thousands of modules are about to load, and leave next to no garbage.
        with collector_paused(), redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        raise InputError(
            f"the MoE kernel of {title} {version} cannot be loaded ({type(error).__name__}: "
            f"{error}). Check that {title} itself runs here; moetune supports "
            f"{_oldest(engine)}, and later releases that keep its interface"
        ) from error


@cache
def kernel_revision(engine: str) -> str | None:
    """The revision of the installed engine's fused-MoE kernel, or None if there is none."""
    path = _package_path(engine, _KERNEL_FILES[engine])
    if path is None:
        return None
    # The file holds other kernels too, whose changes must not make a result stale.
    body = ast.parse(path.read_bytes()).body
    found = [n for n in body if isinstance(n, ast.FunctionDef) and n.name == "fused_moe_kernel"]
    return source_revision(map(ast.unparse, found or body))


def shipped_folder(engine: str) -> Path | None:
    """The folder of the installed engine's own tables, or None if it is not installed."""
    return _package_path(engine, ENGINES[engine].package_folder)


def shipped_table(engine: str, name: str, triton: str | None = None) -> Path | None:
    """The file called `name` that the engine reads when no folder of the user's is set.

    SGLang prefers the folder of the Triton that it runs on: `triton`, else the installed one.
    """
    root = shipped_folder(engine)
    if root is None:
        return None
    folders = [root]
    if engine == "sglang":
        triton = triton or installed_version("triton")
        found = [(v, folder) for folder in root.iterdir() if (v := folder_version(folder.name))]
        folders = [folder for _, folder in sorted(found, reverse=True)]
        if triton:
            folders.insert(0, root / version_folder(triton))
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _oldest(engine: str) -> str:
    return ".".join(map(str, OLDEST[engine]))


def _package_path(engine: str, relative: str) -> Path | None:
    spec = util.find_spec(engine)
    roots = spec.submodule_search_locations if spec else None
    return next(filter(Path.exists, (Path(root, relative) for root in roots or ())), None)
