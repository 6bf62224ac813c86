"""Reads how a config says its experts are stored, and asks the registry which format that is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moetune.errors import InputError
from moetune.spec import Key, check_choice
from moetune.targets.engine.table_name import engine_word, formats_called
from moetune.weights import (
    CHANNEL_FP8,
    CHANNEL_INT8,
    TENSOR_FP8,
    Quantization,
    announced_format,
    dtype_name,
    dtypes,
)

DEFAULT_DTYPE: str = Key._field_defaults["dtype"]

_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_NUMBER_TYPE = re.compile(r"(mx|nv)?(fp|int)[0-9]+")
_WEIGHTS_ONLY_METHODS = ("awq", "gptq", "moe_wna16", "auto-round", "experts_int8")

# A format that moetune cannot run goes by the engines' word for it, with the layout of its scales.
FP8_WORD = "fp8_w8a8"
PER_CHANNEL = "_per_channel"
_MEANINGS = {
    FP8_WORD + "_block": "FP8 in blocks that do not fit the layer as moetune's do",
    "fp8_w8a16": "FP8 weights with 16-bit activations",
    "float8": "FP8 with per-tensor scales",
    "int8_w8a8": "int8 weights and activations, without a scale for each row",
    "int8_w8a16": "int8 weights",
    "int4_w4a16": "int4 weights in groups that it does not name",
    "float32": "32-bit floats",
}
# The engines' words that leave no doubt of the format.
_FORMAT_OF_WORD = {
    engine_word(one.name): one.name for one in (TENSOR_FP8, CHANNEL_FP8, CHANNEL_INT8)
}
# And those that do not say which weights share a scale.
OPEN_WORDS = ("int4_w4a16", "int8_w8a16")


@dataclass(frozen=True)
class _Scheme(Quantization):
    oddity: str = ""  # what keeps moetune from running it, although its numbers are a format's


def unsupported(subject: str, scheme: str) -> InputError:
    return InputError(
        f"{subject} uses an unsupported quantisation, {scheme[:200]}: moetune tunes only"
        f" {', '.join(dtypes())}, and a table for one of those does not serve it"
    )


def engines_only(subject: str, scheme: str) -> InputError:
    return InputError(
        f"{subject} uses {scheme[:200]}, which only the engines' kernels run:"
        " `moetune tune --target vllm|sglang` tunes those"
    )


def format_meant(dtype: str) -> str:
    """The name of the weight format. Any other word is refused, by its meaning if that is known."""
    dtype = _FORMAT_OF_WORD.get(dtype, dtype)
    if dtype in OPEN_WORDS:
        raise InputError(
            f"{dtype} does not say which weights share a scale: give --model, or as --dtype the"
            f" checkpoint's own format among {', '.join(formats_called(dtype))}"
        )
    words = [word for word in _MEANINGS if dtype.startswith(word)]
    if words and dtype not in dtypes():
        raise unsupported("the layer", f"{dtype}, which is {_MEANINGS[max(words, key=len)]}")
    check_choice("dtype", dtype, dtypes())
    return dtype


def is_fp8(dtype: str) -> bool:
    """Whether the engines' scripts would call it `fp8_w8a8`."""
    return dtype.startswith(("fp8_", "float8")) and not dtype.startswith("fp8_w8a16")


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
    if not scheme.oddity and (found := announced_format(scheme)):
        return found.name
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
    if method in ("blockwise_int8", "experts_int8"):
        number = "int8"
    group_size = config.get("group_size") or config.get("q_group_size")
    block = _block(config.get("weight_block_size"), group_size, subject)
    # FBGEMM's FP8 has a scale for each row, and says so nowhere.
    per_channel = method == "fbgemm_fp8"
    number = "fp8" if per_channel else number
    weights_only, oddity = method in _WEIGHTS_ONLY_METHODS, _oddity(config, block)
    return {_Scheme(method, number, block, weights_only, per_channel, oddity)}


def _oddity(settings: dict[str, Any], block: tuple[int, int] | None) -> str:
    """Of a whole config, or of the weights of one of compressed-tensors' groups."""
    # The columns of a group are then scattered over the row.
    by_gptq = settings.get("desc_act") and not settings.get("static_groups")
    if block and (by_gptq or settings.get("actorder") in ("group", "dynamic", True)):
        return "in grouped act-order"
    version = str(settings.get("version") or "gemm").lower()
    is_awq = str(settings.get("quant_method")).lower() == "awq"
    return f"in the {version[:20]} layout" if is_awq and not version.endswith("gemm") else ""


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
    return _Scheme("modelopt", algorithm.lower().removeprefix("w4a16_"))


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
    per_channel = weights.get("strategy") == "channel"
    return _Scheme(method, number, block, weights_only, per_channel, _oddity(weights, block))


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
    text += " with 16-bit activations" if scheme.weights_only else ""
    return f"{text} {scheme.oddity}".rstrip()


def _objects(value: object) -> dict[str, dict[str, Any]]:
    """The members of a JSON object that are objects themselves."""
    members = value.items() if isinstance(value, dict) else ()
    return {name: member for name, member in members if isinstance(member, dict)}
