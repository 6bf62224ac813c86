"""What the environment says. No other module reads the MOETUNE_* variables."""

import math
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

from moetune.spec.checks import check_choice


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


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def plugin() -> str | None:
    """MOETUNE_PLUGIN: what moetune does inside vLLM and SGLang, `kernels` or `tables`."""
    mode = _variable("MOETUNE_PLUGIN")
    if mode is not None:
        check_choice("MOETUNE_PLUGIN", mode := mode.lower(), ("kernels", "tables"))
    return mode


def routing_folder() -> Path | None:
    """MOETUNE_RECORD_ROUTING: the folder into which the layers record their expert ids."""
    given = _variable("MOETUNE_RECORD_ROUTING")
    return Path(given).expanduser() if given else None


def cache_dir() -> Path:
    """MOETUNE_CACHE_DIR, else the user's cache folder. It may not exist yet."""
    given = _variable("MOETUNE_CACHE_DIR")
    return Path(given).expanduser() if given else user_cache_path("moetune")
