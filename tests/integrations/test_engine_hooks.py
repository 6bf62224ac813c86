"""The check of an engine's internals, with pytest itself as the engine."""

import pytest

from moetune.integrations.engine_hooks import ChangedHookError, require_hooks
from moetune.targets.engine.installed import Package

ENGINE = Package("pytest", "Engine", "1.0", "", "")


def test_one_error_names_the_version_and_each_change():
    hooks = {
        "pytest:Config": None,
        "pytest:fail": ("reason", "pytrace"),
        "pytest:gone": None,
        "pytest.gone:run": (),
        "pytest:__version__": (),
        "pytest:xfail": ("why",),
    }
    with pytest.raises(ChangedHookError) as caught:
        require_hooks(ENGINE, hooks)
    message = str(caught.value)
    assert f"Engine {pytest.__version__}" in message and "written for Engine 1.0" in message
    assert "pytest:gone is missing" in message and "pytest.gone:run is missing" in message
    assert "pytest:__version__ is no longer a function" in message
    assert "pytest:xfail takes (reason), not (why)" in message
    assert "pytest:Config" not in message and "pytest:fail" not in message
