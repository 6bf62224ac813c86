"""Makes `import moetune` enough for `experts_implementation="moetune"`, in either import order.

transformers has no plug-in entry point, and importing it here would cost every user seconds. So
each of its registries is filled at the moment when somebody else imports it.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_REGISTRIES = {
    "transformers.integrations.moe": "ALL_EXPERTS_FUNCTIONS",
    "transformers.integrations.finegrained_fp8": "ALL_FP8_EXPERTS_FUNCTIONS",
}
_MODELS = "transformers.modeling_utils"
_WATCHED = (*_REGISTRIES, _MODELS)


def install() -> None:
    """Register with the parts of transformers that are loaded, and with the rest once they are."""
    for name in _WATCHED:
        if name in sys.modules:
            _register(sys.modules[name])
    sys.meta_path.insert(0, _Finder())


def _register(module: ModuleType) -> None:
    # Releases from before the experts interface have neither its method nor a registry.
    if module.__name__ == _MODELS:
        models = getattr(module, "PreTrainedModel", None)
        if hasattr(models, "set_experts_implementation"):
            import_module("moetune.integrations.transformers_ignored").watch(models)
        return
    registry = getattr(module, _REGISTRIES[module.__name__], None)
    if registry is not None:
        experts = import_module("moetune.integrations.transformers_experts")
        experts.register(registry, module.use_experts_implementation)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _WATCHED else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
