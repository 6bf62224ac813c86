"""Gathers one layer's experts from a checkpoint's tensors, as the arguments of `Experts`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moetune.errors import InputError
from moetune.models import families
from moetune.models.config import Model, model_of, read_model
from moetune.models.dtype import engines_only, unsupported
from moetune.models.packings import Matrix, Named, read_matrix
from moetune.spec import is_gated
from moetune.weights import BUILT_IN, INT8, MXFP4, WeightFormat, weight_format
from moetune.weights.dense import SIXTEEN_BIT

# What checkpoints call an expert's gate, up and down matrices.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_FLOATS = {getattr(torch, one.storage_dtype): one for one in SIXTEEN_BIT}


def read_experts(
    tensors: Mapping[str, Tensor],
    prefix: str,
    config: str | os.PathLike[str] | Mapping[str, Any],
    activation: str | None,
    limit: float | None,
) -> dict[str, Any]:
    is_document = isinstance(config, Mapping)
    model = model_of(config, "the config") if is_document else read_model(os.fspath(config))  # type: ignore[arg-type]
    if activation is None:
        activation, stated_limit = model.exact_activation
        limit = stated_limit if limit is None else limit
    layer = Named(tensors, prefix.removesuffix("."))
    if layer.has("down_proj") or layer.has("down_proj_blocks"):
        weights, up, down = _read_stacked(layer, model)
    else:
        weights, up, down = _read_each_expert(layer, model, is_gated(activation))
    arguments = {"w_gate_up": up.values, "w_down": down.values}
    for side, matrix in (("gate_up", up), ("down", down)):
        arguments |= {f"{side}_{name}": getattr(matrix, name) for name in Matrix._fields[1:]}
    return {"dtype": weights.name, "activation": activation, "limit": limit, **arguments}


def _format(model: Model, plain_values: Tensor | None) -> WeightFormat:
    """A quantised model may leave some layers in 16 bits, so the tensors are asked first."""
    if plain_values is not None and plain_values.dtype in _FLOATS:
        return _FLOATS[plain_values.dtype]
    if not model.quantization:
        raise InputError(
            f"the experts are not 16-bit floats, and {model.location} names no quantisation"
        )
    if model.dtype in [one.name for one in INT8]:
        raise engines_only(model.location, model.quantization)
    if model.dtype not in [one.name for one in BUILT_IN]:
        raise unsupported(model.location, model.quantization)
    return weight_format(model.dtype)


def _read_each_expert(
    layer: Named, model: Model, gated: bool
) -> tuple[WeightFormat, Matrix, Matrix]:
    first = layer.within("0")
    spelling = next((one for one in _SPELLINGS if first.within(one[2]).exists()), None)
    if spelling is None:
        raise InputError(
            f"no tensor is named like {first.prefix}.down_proj.weight or {first.prefix}.w2.weight:"
            " the prefix is the part of a name before the expert's number"
        )
    gate, up, down = spelling
    if not gated and first.within(gate).exists() and first.within(up).exists():
        raise InputError(f"{first.prefix} has a gate, so its activation cannot end in _no_mul")
    if layer.within(str(model.experts)).within(down).exists():
        raise InputError(f"{layer.prefix} has more than the config's {model.experts} experts")
    # Without a gate, the one matrix may go by either name.
    ups = [gate, up] if gated else [up if first.within(up).exists() else gate]
    weights = _format(model, first.within(down).get("weight"))

    def stacked(names: list[str]) -> Matrix:
        experts = [layer.within(str(expert)) for expert in range(model.experts)]
        parts = [read_matrix(one.within(name), weights, model) for one in experts for name in names]
        fields = zip(Matrix._fields, zip(*parts, strict=True), strict=True)
        return Matrix(
            *(_stack(f"{names[-1]}'s {name}", field, len(names)) for name, field in fields)  # type: ignore[arg-type]
        )

    return weights, stacked(ups), stacked([down])


def _stack(what: str, parts: tuple[Tensor | None, ...], per_expert: int) -> Tensor | None:
    """[E, ...], with the rows of an expert's parts one after another."""
    if len({None if part is None else (part.shape, part.dtype) for part in parts}) > 1:
        raise InputError(f"the experts differ in the shape or type of {what}, or some lack it")
    if parts[0] is None:
        return None
    rows = torch.stack(parts).view(-1, per_expert, *parts[0].shape)  # type: ignore[arg-type]
    return rows.flatten(1, 2) if parts[0].ndim else rows.squeeze(1)


def _read_stacked(layer: Named, model: Model) -> tuple[WeightFormat, Matrix, Matrix]:
    """All experts lie in one tensor, as in gpt-oss, Llama 4 and Qwen3.5."""
    if layer.has("down_proj_blocks"):
        weights: WeightFormat = MXFP4
        up, down = (
            Matrix(layer.take(f"{name}_blocks").flatten(2), layer.take(f"{name}_scales"))
            for name in ("gate_up_proj", "down_proj")
        )
    else:
        w_up, w_down = layer.take("gate_up_proj"), layer.take("down_proj")
        if w_down.dtype not in _FLOATS or (w_up.ndim, w_down.ndim) != (3, 3):
            raise InputError(
                f"{layer.prefix}.down_proj is {w_down.dtype} {list(w_down.shape)}; experts that lie"
                " in one tensor are read only in 16 bits, or in gpt-oss's MXFP4"
            )
        weights = _FLOATS[w_down.dtype]
        if w_up.shape[1] == w_down.shape[2]:  # [E, H, 2F] and [E, F, H]
            w_up, w_down = w_up.mT.contiguous(), w_down.mT.contiguous()
        up, down = Matrix(w_up), Matrix(w_down)
    up = up._replace(bias=layer.get("gate_up_proj_bias"))
    if model.is_family(families.INTERLEAVED):
        up = Matrix(*(None if one is None else _gate_rows_first(one) for one in up))  # type: ignore[arg-type]
    return weights, up, down._replace(bias=layer.get("down_proj_bias"))


def _gate_rows_first(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1)
