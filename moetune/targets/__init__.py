"""The kernels that can be tuned: moetune's own, the engines', and those of other packages."""

import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points

from moetune.errors import InputError
from moetune.targets.base import Binding, Target

__all__ = [
    "NATIVE",
    "Binding",
    "Target",
    "find_target",
    "get_target",
    "load_target",
    "target_names",
]

NATIVE = "native"
ENTRY_POINT_GROUP = "moetune.targets"

# Named as entry points are, but listed here so that a checkout works without being installed.
_BUILT_IN = {
    NATIVE: "moetune.targets.native.target:TARGET",
    "vllm": "moetune.targets.vllm.target:TARGET",
    "sglang": "moetune.targets.sglang.target:TARGET",
}
_loaded: dict[str, Target] = {}


@cache
def _installed() -> Mapping[str, str]:
    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def target_names() -> tuple[str, ...]:
    """The built-in targets, then those that are installed or have been loaded."""
    return tuple(dict.fromkeys([*_BUILT_IN, *_installed(), *_loaded]))


def find_target(name: str) -> Target | None:
    """The target of this name, if there is one here. A name is never taken for a module."""
    if name not in _loaded:
        if (place := _BUILT_IN.get(name) or _installed().get(name)) is None:
            return None
        target = _import_target(place)
        if target.name != name:
            raise InputError(f"the entry point {name} gives a target named {target.name}")
        _loaded[name] = target
    return _loaded[name]


def get_target(name: str) -> Target:
    """As `find_target`, but an unknown name is an error."""
    if not isinstance(name, str) or (target := find_target(name)) is None:
        raise InputError(f"target must be one of {', '.join(target_names())}, not {name!r}")
    return target


def load_target(text: str) -> Target:
    """A target by its name, or as `module:attribute`, after which its name finds it too.

    This imports a module, so the text must be the user's own, and never a row's or a request's.
    """
    if ":" not in text:
        return get_target(text)
    target = _import_target(text)
    if find_target(target.name) not in (None, target):
        raise InputError(f"{text} is named {target.name}, and another target has that name")
    _loaded[target.name] = target
    return target


def _import_target(place: str) -> Target:
    try:
        target = pkgutil.resolve_name(place)
    except Exception as error:  # another package's import may raise anything
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the target {place} cannot be loaded ({cause})") from error
    if not isinstance(target, Target):
        raise InputError(f"{place} is not an instance of moetune.targets.Target")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", getattr(target, "name", "")):
        raise InputError(f"the name of {place} must be lower-case letters, digits, _ and -")
    return target
