"""The formats of expert weights, one to a file, and their registry."""

from moetune.errors import InputError
from moetune.weights.base import Quantization, WeightFormat
from moetune.weights.dense import BF16, FP16, FP32
from moetune.weights.fp4 import MXFP4, NVFP4
from moetune.weights.fp8_block import BLOCK64_FP8, BLOCK_FP8
from moetune.weights.fp8_rows import CHANNEL_FP8, TENSOR_FP8
from moetune.weights.int4 import INT4
from moetune.weights.int8 import CHANNEL_INT8, CHANNEL_INT8_A16, GROUP_INT8, INT8

__all__ = [
    "BF16",
    "BLOCK64_FP8",
    "BLOCK_FP8",
    "BUILT_IN",
    "CHANNEL_FP8",
    "CHANNEL_INT8",
    "CHANNEL_INT8_A16",
    "FP16",
    "FP32",
    "GROUP_INT8",
    "INT4",
    "INT8",
    "MXFP4",
    "NVFP4",
    "TENSOR_FP8",
    "Quantization",
    "WeightFormat",
    "announced_format",
    "dtype_name",
    "dtypes",
    "register",
    "weight_format",
]

# The formats that moetune's own kernels run.
BUILT_IN = (BF16, FP16, BLOCK_FP8, BLOCK64_FP8, CHANNEL_FP8, TENSOR_FP8, *INT4, MXFP4, NVFP4)
_FORMATS: dict[str, WeightFormat] = {one.name: one for one in (*BUILT_IN, *INT8)}


def register(weights: WeightFormat) -> None:
    """Make a format known to shapes, keys, models and the reference."""
    for name in (weights.name, *weights.aliases):
        if dtype_name(name) in _FORMATS:
            raise InputError(f"there is already a weight format named {name}")
    _FORMATS[weights.name] = weights


def dtypes() -> tuple[str, ...]:
    """The names of the known formats."""
    return tuple(_FORMATS)


def weight_format(name: str) -> WeightFormat:
    if name not in _FORMATS:
        raise InputError(f"dtype must be one of {', '.join(_FORMATS)}, not {name!r}")
    return _FORMATS[name]


def dtype_name(text: str) -> str:
    """A format's name, given any spelling. Other words are kept: they may select imported rows."""
    word = text.lower()
    return next((one.name for one in _FORMATS.values() if word in one.aliases), word)


def announced_format(quantization: Quantization) -> WeightFormat | None:
    """The format of a quantised checkpoint's experts, if it is a known one."""
    return next((one for one in _FORMATS.values() if one.announced_by(quantization)), None)
