"""Reads how a config says its experts are stored, and asks the registry which format that is."""

import re
from collections.abc import Mapping
from typing import Any

from moetune.errors import InputError
from moetune.spec import Key
from moetune.weights import Quantization, announced_format, dtype_name, dtypes

DEFAULT_DTYPE: str = Key._field_defaults["dtype"]

_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_NUMBER_TYPE = re.compile(r"(mx|nv)?(fp|int)[0-9]+")
_WEIGHTS_ONLY_METHODS = ("awq", "gptq")


def unsupported(subject: str, scheme: str) -> InputError:
    return InputError(
        f"{subject} uses an unsupported quantisation, {scheme[:200]}: moetune tunes"
        f" {', '.join(dtypes())}; give --dtype to tune this shape in one of those"
    )


def weight_dtype(fields: Mapping[str, Any], subject: str) -> str:
    """The name of the experts' weight format, from a config's fields."""
    schemes = _quantizations(fields, subject)
    if not schemes:
        return _unquantized_dtype(fields, subject)
    found, *others = {announced_format(scheme) for scheme in schemes}
    if found is None or others:
        raise unsupported(subject, " and ".join(sorted(map(_describe, schemes))))
    return found.name


def _unquantized_dtype(fields: Mapping[str, Any], subject: str) -> str:
    name = str(fields.get("dtype") or fields.get("torch_dtype") or "auto")
    name = name.strip().lower().removeprefix("torch.")
    if name in ("float32", "auto"):  # servers load an fp32 checkpoint in 16 bits
        return DEFAULT_DTYPE
    if dtype_name(name) not in dtypes():
        raise unsupported(subject, name)
    return dtype_name(name)


def _quantizations(fields: Mapping[str, Any], subject: str) -> set[Quantization]:
    """Each way in which the config quantises experts. Different layers may use different ones."""
    # A model whose experts have 4 bits may describe only its other layers in the usual place.
    expert_dtype = str(fields.get("expert_dtype") or "").lower()
    if "4" in expert_dtype.replace("e4m3", ""):
        return {Quantization(expert_dtype, expert_dtype)}
    config = next((fields[name] for name in _QUANTIZATION_FIELDS if fields.get(name)), None)
    if config is None:
        return set()
    if not isinstance(config, dict):
        return {Quantization(str(config))}
    method = str(config.get("quant_method") or "").strip().lower()
    if algorithms := _modelopt_algorithms(config):
        return {Quantization("modelopt", algorithm.lower()) for algorithm in algorithms}
    if groups := list(_objects(config.get("config_groups")).values()):
        for_experts = [group for group in groups if "expert" in str(group.get("targets")).lower()]
        return {_of_group(method, group, subject) for group in for_experts or groups}
    bits = config.get("bits") or config.get("w_bit")
    number = method if _NUMBER_TYPE.fullmatch(method) else f"int{bits}" if bits else ""
    block = _block(config.get("weight_block_size"), config.get("group_size"), subject)
    return {Quantization(method, number, block, method in _WEIGHTS_ONLY_METHODS)}


def _modelopt_algorithms(config: dict[str, Any]) -> set[str]:
    """NVIDIA's tool names an algorithm for the experts, for each layer, or for the whole model."""
    if config.get("moe_quant_algo"):
        return {str(config["moe_quant_algo"])}
    by_layer = {
        str(layer.get("quant_algo"))
        for name, layer in _objects(config.get("quantized_layers")).items()
        if "experts" in name and "shared" not in name
    }
    return by_layer or ({str(config["quant_algo"])} if config.get("quant_algo") else set())


def _of_group(method: str, group: dict[str, Any], subject: str) -> Quantization:
    """One of compressed-tensors' `config_groups`."""
    weights = _objects(group).get("weights", {})
    number = f"{'fp' if weights.get('type') == 'float' else 'int'}{weights.get('num_bits')}"
    block = _block(weights.get("block_structure"), weights.get("group_size"), subject)
    weights_only = "input_activations" in group and not group["input_activations"]
    return Quantization(method, number, block, weights_only)


def _block(sides: object, group_size: object, subject: str) -> tuple[int, int] | None:
    """The rows and columns that share a scale, from [128, 128], "128x128" or a group size."""
    if not sides:
        columns = _positive(group_size)  # -1 stands for a whole row
        return (1, columns) if columns else None
    parts = sides if isinstance(sides, list) else str(sides).split("x")
    match [_positive(part) for part in parts]:
        case [int(rows), int(columns)]:
            return rows, columns
    raise unsupported(subject, f"blocks of {sides}")


def _positive(value: object) -> int | None:
    found = re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(value))
    return int(found[1]) if found else None


def _describe(scheme: Quantization) -> str:
    text = scheme.method or "of an unnamed kind"
    if scheme.number.startswith("int"):
        text += f" ({scheme.number.removeprefix('int')}-bit)"
    elif scheme.number not in ("", scheme.method):
        text += f" ({scheme.number.upper()})"
    if scheme.block:
        text += f" in blocks of {list(scheme.block)}"
    elif re.fullmatch(r"(fp|int)8", scheme.number):
        text += " without block scales (per-tensor or per-channel)"
    return text + (" with 16-bit activations" if scheme.weights_only else "")


def _objects(value: object) -> dict[str, dict[str, Any]]:
    """The members of a JSON object that are objects themselves."""
    members = value.items() if isinstance(value, dict) else ()
    return {name: member for name, member in members if isinstance(member, dict)}
