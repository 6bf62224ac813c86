"""Running the kernels on CPU tensors, under TRITON_INTERPRET=1."""

from typing import Any

from triton import knobs

INTERPRETED: bool = knobs.runtime.interpret


def _allow_runtime_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


if INTERPRETED:
    _allow_runtime_loop_bounds()
