"""What the environment says. No other module reads the MOETUNE_* variables."""

import os
import shutil
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def database_location(given: str | os.PathLike[str] | None = None) -> str:
    """The path or URL given, else MOETUNE_DB, else a file in the user's data folder."""
    if given is not None:
        return os.fspath(given)
    return _variable("MOETUNE_DB") or str(user_data_path("moetune") / "moetune.db")


def source() -> str | None:
    """MOETUNE_SOURCE: the URL, database or table file from which ops take their configs."""
    return _variable("MOETUNE_SOURCE")


def token() -> str | None:
    """MOETUNE_TOKEN: the bearer token for writes to the service."""
    return _variable("MOETUNE_TOKEN")


def has_gpu_driver() -> bool:
    """Whether a GPU may be present. Asking torch is certain, but takes seconds."""
    nodes = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    return any(Path(node).exists() for node in nodes) or shutil.which("nvidia-smi") is not None


def cache_dir() -> Path:
    """MOETUNE_CACHE_DIR, else the user's cache folder. It may not exist yet."""
    given = _variable("MOETUNE_CACHE_DIR")
    return Path(given).expanduser() if given else user_cache_path("moetune")
