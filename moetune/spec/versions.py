"""The versions of installed packages, found without importing them."""

import re
from functools import cache
from importlib import metadata


def installed_version(package: str) -> str | None:
    """The version of an installed package, or None."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@cache
def installed_triton() -> str | None:
    """As `triton.__version__` has it, without a build's suffix."""
    return (installed_version("triton") or "").partition("+")[0] or None


def release(version: str | None) -> tuple[int, ...]:
    """A version's leading numbers, for ordering: (3, 6, 0) for "3.6.0+git1"."""
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", version or "")[:3])
