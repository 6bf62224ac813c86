"""Warns when a transformers model is told to use moetune, and has experts that will not.

transformers accepts the setting for any model, and one that ignores it never calls moetune. So the
three methods through which a model gets the setting are watched.
"""

import warnings
from functools import wraps
from typing import Any

NAME = "moetune"


def watch(model_class: Any) -> None:
    """`model_class` is transformers' `PreTrainedModel`."""
    post_init, load = model_class.post_init, model_class.from_pretrained.__func__
    switch = model_class.set_experts_implementation

    @wraps(post_init)
    def after_building(model: Any, *args: Any, **options: Any) -> None:
        post_init(model, *args, **options)
        _warn_if_ignored(model, model.config._experts_implementation)

    @wraps(load)
    def after_loading(cls: Any, *args: Any, **options: Any) -> Any:
        """A quantiser may have replaced the experts since the model was built."""
        loaded = load(cls, *args, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        _warn_if_ignored(model, options.get("experts_implementation"))
        return loaded

    @wraps(switch)
    def after_switching(model: Any, experts_implementation: Any) -> None:
        switch(model, experts_implementation)
        _warn_if_ignored(model, experts_implementation)

    model_class.post_init = after_building
    model_class.from_pretrained = classmethod(after_loading)
    model_class.set_experts_implementation = after_switching


def _warn_if_ignored(model: Any, setting: Any) -> None:
    if NAME not in (setting.values() if isinstance(setting, dict) else [setting]):
        return
    # The decorator that dispatches on the setting also gives each module its layout flags.
    ignoring = {
        type(module).__name__
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts"
        and not any(hasattr(part, "is_transposed") for part in module.modules())
    }
    for kind in sorted(ignoring):
        warnings.warn(
            f'{kind} ignores experts_implementation="{NAME}", so this model runs its own code',
            stacklevel=1,  # from one place, so that nested models do not repeat it
        )
