"""SwiGLU as an op of its own. The expert layer applies it inside its up GEMM instead."""

from torch import Tensor

from moetune.errors import InputError
from moetune.kernels import checks
from moetune.kernels.jit.rows import gate_rows
from moetune.kernels.launcher import launch
from moetune.spec.sizes import cdiv

_BLOCK = 1024


def silu_and_mul(x: Tensor) -> Tensor:
    """[..., 2F] -> [..., F]: SiLU of the first half times the second half, computed in fp32."""
    checks.check_tensor("x", x, (None,) * max(getattr(x, "ndim", 2), 1), checks.FLOATS)
    checks.tensor_device(x)
    width, odd = divmod(x.shape[-1], 2)
    if odd:
        raise InputError(f"the last dimension of x must be even, not {x.shape[-1]}")
    out = x.new_empty((*x.shape[:-1], width))
    if out.numel():
        x = checks.with_dense_rows(x.reshape(-1, 2 * width))
        with checks.on_device_of(x):
            launch(
                gate_rows, len(x) * cdiv(width, _BLOCK), x, x.stride(0), out, F=width, BLOCK=_BLOCK
            )
    return out
