"""What the launchers check and learn about their tensors."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.kernels.triton_api import INTERPRETED
from moetune.spec import Device
from moetune.spec.devices import local_device
from moetune.weights import BF16, BLOCK_FP8, FP16, FP32

FORMATS = {getattr(torch, one.storage_dtype): one for one in (BF16, FP16, FP32, BLOCK_FP8)}
SIXTEEN_BIT_FLOATS = (torch.bfloat16, torch.float16)
FLOATS = (*SIXTEEN_BIT_FLOATS, torch.float32)
INDICES = (torch.int32, torch.int64)
# Routes and rows are counted in int32, with room for a last partial tile.
MAX_ROWS = 2**30
# Few multiprocessors, so that persistent loops go round in small tests.
INTERPRETER = Device("Triton interpreter", "cpu", 4, 227 * 1024, 2**20)
_NO_SWITCH = nullcontext()


@cache
def _gpu(index: int) -> Device:
    return local_device(index)


def current_device() -> Device:
    if INTERPRETED and not torch.cuda.is_available():
        return INTERPRETER
    return local_device()


def tensor_device(tensor: Tensor) -> Device:
    if tensor.is_cuda:
        return _gpu(tensor.get_device())
    if INTERPRETED and tensor.is_cpu:
        return INTERPRETER
    raise InputError(
        f"moetune's kernels need GPU tensors, and this one is on {tensor.device}; "
        "to run them slowly on CPU tensors, set TRITON_INTERPRET=1 before starting Python"
    )


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever one holds the tensors."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return _NO_SWITCH


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    beside: Tensor | None = None,
) -> None:
    """Refuse a tensor of another shape (None is any size), dtype or device than asked for."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    sizes = tensor.shape
    if sizes != shape and (
        len(sizes) != len(shape)
        or any(want is not None and want != size for want, size in zip(shape, sizes, strict=True))
    ):
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise InputError(f"{name} must have shape [{wanted}], not {list(sizes)}")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if beside is not None and tensor.device != beside.device:
        raise InputError(f"{name} is on {tensor.device}, but the other inputs on {beside.device}")
    if tensor.is_neg():  # its memory holds the opposite of its values
        raise InputError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    if INTERPRETED and tensor.dtype == torch.bfloat16:
        raise InputError(f"{name} is bf16, which Triton's interpreter gets wrong; use fp16 or fp32")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{name} must be a number, not {type(value).__name__}")


def check_rows(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{rows:,} {name} are above the limit of {MAX_ROWS:,}; split the batch")


def with_dense_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if each row is contiguous, however far apart rows are; else a copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_if_fresh(rows: Tensor) -> Tensor:
    """The matrix itself if it lies in memory as a new one would, else a copy that does.

    Strides and alignment decide which kernel reads it, and how threads share its sums.
    """
    if rows.stride() == (rows.shape[1], 1) and rows.data_ptr() % 16 == 0:
        return rows
    return rows.new_empty(rows.shape).copy_(rows)


def dependent_launch(device: Device) -> dict[str, bool]:
    """Launch arguments that let a kernel start while the one before it ends (Hopper and newer)."""
    return {"PDL": True, "launch_pdl": True} if device.capability >= 90 else {"PDL": False}
