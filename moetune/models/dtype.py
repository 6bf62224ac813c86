"""Reads how a config says its experts are stored, and asks the registry which format that is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moetune.errors import InputError
from moetune.spec import Key, check_choice
from moetune.weights import BLOCK_FP8, Quantization, announced_format, dtype_name, dtypes

DEFAULT_DTYPE: str = Key._field_defaults["dtype"]

_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_NUMBER_TYPE = re.compile(r"(mx|nv)?(fp|int)[0-9]+")
_WEIGHTS_ONLY_METHODS = ("awq", "gptq", "moe_wna16", "auto-round")

# A format that moetune cannot run goes by the engines' word for it, with the layout of its scales.
FP8_WORD = "fp8_w8a8"
PER_CHANNEL = "_per_channel"
_MEANINGS = {
    FP8_WORD: "FP8 with per-tensor scales (for vLLM, also per-channel ones)",
    FP8_WORD + PER_CHANNEL: "FP8 with per-channel scales",
    FP8_WORD + "_block": "FP8 in blocks that do not fit the layer as moetune's do",
    "fp8_w8a16": "FP8 weights with 16-bit activations",
    "float8": "FP8 with per-tensor scales",
    "int8_w8a8": "int8 weights and activations",
    "int8_w8a16": "int8 weights",
    "int4_w4a16": "int4 weights",
    "mxfp4": "MXFP4",
    "nvfp4": "NVFP4",
    "float32": "32-bit floats",
}
_OTHER_NAMES = {
    "fp8_tensor": FP8_WORD,
    "fp8_channel": FP8_WORD + PER_CHANNEL,
    **{f"int4_g{group}": "int4_w4a16" for group in (32, 64, 128)},
}


@dataclass(frozen=True)
class _Scheme(Quantization):
    per_channel: bool = False


def unsupported(subject: str, scheme: str) -> InputError:
    return InputError(
        f"{subject} uses an unsupported quantisation, {scheme[:200]}: moetune tunes only"
        f" {', '.join(dtypes())}, and a table for one of those does not serve it"
    )


def check_tunable(dtype: str) -> None:
    """Refuse, by its meaning if that is known, a word that is not a weight format's name."""
    words = [word for word in _MEANINGS if dtype.startswith(word)]
    if words and dtype not in dtypes():
        raise unsupported("the layer", f"{dtype}, which is {_MEANINGS[max(words, key=len)]}")
    check_choice("dtype", dtype, dtypes())


def typed_dtype(text: str) -> str:
    """What `--dtype` says, in the one spelling that the rest of moetune uses."""
    name = dtype_name(text)
    return name if name in dtypes() else _OTHER_NAMES.get(name, name)


def is_fp8(dtype: str) -> bool:
    """Whether the engines' scripts would call it `fp8_w8a8`."""
    return dtype.startswith((FP8_WORD, BLOCK_FP8.name, "float8"))


def weight_dtype(fields: Mapping[str, Any], subject: str) -> str:
    """The name of the experts' weight format, or else the engines' word for it."""
    schemes = _quantizations(fields, subject)
    if not schemes:
        return _unquantized_dtype(fields, subject)
    found, *others = map(_name, schemes)
    if found is None or set(others) - {found}:
        raise unsupported(subject, describe_quantization(fields, subject))
    return found


def describe_quantization(fields: Mapping[str, Any], subject: str) -> str:
    return " and ".join(sorted(map(_describe, _quantizations(fields, subject))))


def quantization_config(fields: Mapping[str, Any]) -> Any:
    return next((fields[name] for name in _QUANTIZATION_FIELDS if fields.get(name)), None)


def _name(scheme: _Scheme) -> str | None:
    if found := announced_format(scheme):
        return found.name
    if scheme.number in ("mxfp4", "nvfp4"):
        return scheme.number
    if scheme.number not in ("fp8", "int8", "int4"):
        return None
    if scheme.weights_only:  # a group size is in no file's name
        return f"{scheme.number}_w{scheme.number[-1]}a16"
    if scheme.number == "int4":
        return None
    block = "_block{}x{}".format(*scheme.block) if scheme.block else ""
    return f"{scheme.number}_w8a8{block}{PER_CHANNEL * scheme.per_channel}"


def _unquantized_dtype(fields: Mapping[str, Any], subject: str) -> str:
    name = str(fields.get("dtype") or fields.get("torch_dtype") or "auto")
    name = name.strip().lower().removeprefix("torch.")
    if name in ("float32", "auto"):  # servers load an fp32 checkpoint in 16 bits
        return DEFAULT_DTYPE
    if dtype_name(name) not in dtypes():
        raise unsupported(subject, name)
    return dtype_name(name)


def _quantizations(fields: Mapping[str, Any], subject: str) -> set[_Scheme]:
    """Each way in which the config quantises experts. Different layers may use different ones."""
    # A model whose experts have 4 bits may describe only its other layers in the usual place.
    expert_dtype = str(fields.get("expert_dtype") or "").lower()
    if "4" in expert_dtype.replace("e4m3", ""):
        return {_Scheme(expert_dtype, "mxfp4" if expert_dtype == "fp4" else expert_dtype)}
    config = quantization_config(fields)
    if config is None:
        return set()
    if not isinstance(config, dict):
        return {_Scheme(str(config))}
    method = str(config.get("quant_method") or "").strip().lower()
    if algorithms := _modelopt_algorithms(config):
        return set(map(_of_modelopt, algorithms))
    if groups := list(_objects(config.get("config_groups")).values()):
        for_experts = [group for group in groups if "expert" in str(group.get("targets")).lower()]
        return {_of_group(method, group, subject) for group in for_experts or groups}
    if method in ("w8a8_int8", "w8a8_fp8"):  # SGLang's own
        return {_Scheme(method, method.removeprefix("w8a8_"), per_channel=True)}
    bits = config.get("bits") or config.get("w_bit")
    number = method if _NUMBER_TYPE.fullmatch(method) else f"int{bits}" if bits else ""
    if method == "blockwise_int8":
        number = "int8"
    block = _block(config.get("weight_block_size"), config.get("group_size"), subject)
    return {_Scheme(method, number, block, method in _WEIGHTS_ONLY_METHODS)}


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


def _of_modelopt(algorithm: str) -> _Scheme:
    if algorithm.upper() == "FP8_PER_CHANNEL_PER_TOKEN":
        return _Scheme("modelopt", "fp8", per_channel=True)
    return _Scheme("modelopt", algorithm.lower())


def _of_group(method: str, group: dict[str, Any], subject: str) -> _Scheme:
    """One of compressed-tensors' `config_groups`."""
    weights = _objects(group).get("weights", {})
    number = f"{'fp' if weights.get('type') == 'float' else 'int'}{weights.get('num_bits')}"
    block = _block(weights.get("block_structure"), weights.get("group_size"), subject)
    if number == "fp4" and block in ((1, 16), (1, 32)):
        number = "nvfp4" if block == (1, 16) else "mxfp4"
    if "input_activations" in group:
        weights_only = not group["input_activations"]
    else:
        weights_only = number == "int4" or (number == "int8" and block is not None)
    return _Scheme(method, number, block, weights_only, weights.get("strategy") == "channel")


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


def _describe(scheme: _Scheme) -> str:
    text = scheme.method or "of an unnamed kind"
    if scheme.number.startswith("int"):
        text += f" ({scheme.number.removeprefix('int')}-bit)"
    elif scheme.number not in ("", scheme.method):
        text += f" ({scheme.number.upper()})"
    if scheme.block:
        text += f" in blocks of {list(scheme.block)}"
    elif re.fullmatch(r"(fp|int)8", scheme.number):
        text += f" with per-{'channel' if scheme.per_channel else 'tensor'} scales"
    return text + (" with 16-bit activations" if scheme.weights_only else "")


def _objects(value: object) -> dict[str, dict[str, Any]]:
    """The members of a JSON object that are objects themselves."""
    members = value.items() if isinstance(value, dict) else ()
    return {name: member for name, member in members if isinstance(member, dict)}
