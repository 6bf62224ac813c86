"""Running the kernels on CPU tensors, under TRITON_INTERPRET=1."""

from functools import cache, partial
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


@cache
def hopper_kernel(itemsize: int) -> tuple[Any, Any, int]:
    """The specialized kernel, the maker of its descriptors, and the rows of a block of `a`."""
    # Gluon is imported only when needed, so the portable kernels outlive a change in its API.
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

    from moetune.kernels.jit.ring import ROW_BYTES, UNIT
    from moetune.kernels.jit.specialized import specialized_gemm

    layout = NVMMASharedLayout(ROW_BYTES.value, 8 * itemsize, rank=2)
    return specialized_gemm, partial(GluonDescriptor, layout=layout), UNIT.value


def can_build_hopper() -> bool:
    """Whether the specialized kernel can run under this Triton. The interpreter runs no Gluon."""
    return not INTERPRETED
