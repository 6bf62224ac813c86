"""The engine that is installed beside moetune, found without importing it."""

import re
from importlib import metadata, util
from pathlib import Path

from moetune.engines.names import ENGINES, folder_version, version_folder
from moetune.errors import InputError

# The releases whose kernels and loaders moetune was written against. Later ones are tried.
OLDEST = {"vllm": (0, 35), "sglang": (1, 0)}


def installed_version(package: str) -> str | None:
    """The version of an installed package, or None."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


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


def unusable_engine(engine: str, cause: Exception) -> InputError:
    """The error for an engine that is installed, but whose kernel does not load."""
    title = ENGINES[engine].title
    return InputError(
        f"the MoE kernel of {title} {installed_version(engine)} cannot be loaded "
        f"({type(cause).__name__}: {cause}). Check that {title} itself runs here; "
        f"moetune supports {_oldest(engine)}, and later releases that keep its interface"
    )


def shipped_folder(engine: str) -> Path | None:
    """The folder of the installed engine's own tables, or None if it is not installed."""
    spec = util.find_spec(engine)
    roots = spec and spec.submodule_search_locations
    folders = (Path(root, ENGINES[engine].package_folder) for root in roots or ())
    return next((folder for folder in folders if folder.is_dir()), None)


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
