"""Reads one matrix as each quantising tool stores it, into the layout that the kernels take."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.models.config import Model
from moetune.weights import MXFP4, NVFP4, WeightFormat
from moetune.weights.four_bit import pack_nibbles, unpack_nibbles

# AWQ puts columns 0, 2, 4, 6, 1, 3, 5, 7 into a word. This is each column's place there.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class Matrix(NamedTuple):
    """N rows and K columns. The fields after the first are named as `Experts` names them."""

    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    global_scale: Tensor | None = None
    bias: Tensor | None = None


class Named(NamedTuple):
    """The tensors whose names begin with a prefix."""

    tensors: Mapping[str, Tensor]
    prefix: str

    def within(self, name: str) -> "Named":
        return Named(self.tensors, self._full(name))

    def exists(self) -> bool:
        """Whether it is a matrix."""
        return any(map(self.has, ("weight", "weight_packed", "qweight")))

    def has(self, name: str) -> bool:
        return self._full(name) in self.tensors

    def get(self, name: str) -> Tensor | None:
        return self.tensors[self._full(name)] if self.has(name) else None

    def take(self, *spellings: str) -> Tensor:
        for name in filter(self.has, spellings):
            return self.tensors[self._full(name)]
        raise InputError(f"the checkpoint has no {' or '.join(map(self._full, spellings))}")

    def _full(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name


def read_matrix(named: Named, weights: WeightFormat, model: Model) -> Matrix:
    try:
        if weights.takes_zeros:
            matrix = _int4(named, weights, model)
        elif weights in (MXFP4, NVFP4):
            matrix = _fp4(named, weights)
        elif weights.scaled:
            matrix = _fp8(named, weights)
        else:
            matrix = Matrix(named.take("weight"))
    except (RuntimeError, IndexError) as error:  # torch's, for a tensor of another shape
        raise InputError(f"{named.prefix} is not laid out as {weights.name}: {error}") from None
    return matrix._replace(bias=named.get("bias"))


def _fp8(named: Named, weights: WeightFormat) -> Matrix:
    """A static `input_scale` is not read: the kernels find each token's own."""
    values = named.take("weight")
    # Despite its name, `weight_scale_inv` multiplies.
    scale = named.take("weight_scale_inv", "weight_scale", "scale").float()
    if weights.scales_rows:
        scale = scale.reshape((weights.scale_shape(1, *values.shape) or ())[1:])
    return Matrix(values, scale)


def _fp4(named: Named, weights: WeightFormat) -> Matrix:
    values = named.take("weight_packed", "weight").view(torch.uint8)
    scale = named.take("weight_scale", "scale")
    if weights is MXFP4:
        return Matrix(values, scale)
    if named.has("weight_global_scale"):  # compressed-tensors divides where ModelOpt multiplies
        factor = 1 / named.take("weight_global_scale").float()
    else:
        factor = named.take("weight_scale_2").float()
    return Matrix(values, scale, global_scale=factor.reshape(()))


def _int4(named: Named, weights: WeightFormat, model: Model) -> Matrix:
    readers = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_int4}
    if model.quant_method not in readers:
        raise InputError(
            f"int4 is read as {', '.join(readers)} pack it, not as {model.quant_method} does"
        )
    order = named.get("g_idx" if named.has("g_idx") else "weight_g_idx")
    if order is not None and bool((order.diff() < 0).any()):
        raise InputError(f"{named.prefix} is in grouped act-order, which moetune cannot run")
    return readers[model.quant_method](named, model)


def words_as_bytes(words: Tensor) -> Tensor:
    """int32 [..., n] as bytes [..., 4n], the lowest first."""
    if words.dtype != torch.int32:
        raise RuntimeError(f"its packed words are {words.dtype}, not torch.int32")
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _gptq(named: Named, model: Model) -> Matrix:
    """Words [K / 8, N] that run along K, and zero points [K / g, N / 8] that run along N."""
    zero = None
    if model.quant_field("sym") is False:
        zero = unpack_nibbles(words_as_bytes(named.take("qzeros"))).T
        version = model.quant_field("checkpoint_format") or model.quant_field("format")
        if version != "gptq_v2":  # the first version stores one less
            zero = (zero + 1) & 15
    return Matrix(words_as_bytes(named.take("qweight").T), named.take("scales").T, zero)


def _awq(named: Named, model: Model) -> Matrix:
    """Words [K, N / 8] and zero points [K / g, N / 8], both along N and shuffled."""
    zero = None if model.quant_field("zero_point") is False else awq_codes(named.take("qzeros")).T
    return Matrix(pack_nibbles(awq_codes(named.take("qweight")).T), named.take("scales").T, zero)


def awq_codes(words: Tensor) -> Tensor:
    """[rows, N / 8] as [rows, N], one to a byte and in order."""
    shuffled = unpack_nibbles(words_as_bytes(words)).view(len(words), -1, 8)
    return shuffled[..., _AWQ_PLACES].flatten(1)


def _compressed_int4(named: Named, model: Model) -> Matrix:
    """Words [N, K / 8] as the kernels take them, and zero points [N / 8, K / g] along N."""
    values, zero = words_as_bytes(named.take("weight_packed")), named.get("weight_zero_point")
    if zero is not None:
        zero = compressed_zeros(zero)[: len(values)]
    return Matrix(values, named.take("weight_scale"), zero)


def compressed_zeros(words: Tensor) -> Tensor:
    """[N / 8, K / g] as [N, K / g], one to a byte."""
    return unpack_nibbles(words_as_bytes(words.T)).T
