"""Checks that the installed engine still has the internals to which a plug-in attaches."""

import inspect
import pkgutil
from collections.abc import Mapping

from moetune.errors import MoetuneError
from moetune.spec.versions import installed_version
from moetune.targets.engine.installed import Package

# "module:Class.method" and the names of all its parameters, or None if it only has to exist.
Hooks = Mapping[str, tuple[str, ...] | None]


class ChangedHookError(MoetuneError):
    """An engine whose internals are not those that the plug-in was written for."""

    def __init__(self, package: Package, change: str) -> None:
        version = installed_version(package.name) or "(version unknown)"
        super().__init__(
            f"moetune's plug-in cannot attach to {package.title} {version}: {change}. It was "
            f"written for {package.title} {package.oldest}. Install a matching moetune, or unset "
            "MOETUNE_PLUGIN"
        )


def require_hooks(package: Package, hooks: Hooks) -> None:
    """Import each hook, and raise one ChangedHookError that names all that have changed.

    A new parameter counts as a change, since it may ask for something that we would not do.
    """
    changes = [change for name in hooks if (change := _change_in(name, hooks[name]))]
    if changes:
        raise ChangedHookError(package, "; ".join(changes))


def _change_in(name: str, expected: tuple[str, ...] | None) -> str | None:
    try:
        hook = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        return f"{name} is missing ({error})"
    if expected is None:
        return None
    if not callable(hook):
        return f"{name} is no longer a function"
    found = tuple(inspect.signature(hook).parameters)
    if found != expected:
        return f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})"
    return None
