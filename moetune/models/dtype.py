"""The dtype of a model's expert weights, and the other spellings of moetune's dtypes."""

from collections.abc import Mapping
from typing import Any

from moetune.errors import InputError
from moetune.spec import FP8_BLOCK
from moetune.weights import dtype_name, dtypes

_BLOCK = [str(FP8_BLOCK)] * 2
_PLAIN_FP8 = "FP8 without block scales (per-tensor or per-channel)"


def unsupported(subject: str, scheme: str) -> InputError:
    return InputError(
        f"{subject} uses an unsupported quantisation, {scheme}: moetune tunes bf16, fp16 and FP8"
        f" in {FP8_BLOCK}x{FP8_BLOCK} blocks; give --dtype to tune this shape in one of those"
    )


def weight_dtype(fields: Mapping[str, Any], subject: str) -> str:
    """The experts' dtype, from a config's fields."""
    expert_dtype = str(fields.get("expert_dtype") or "").lower()
    if "4" in expert_dtype.replace("e4m3", ""):
        raise unsupported(subject, f"{expert_dtype} experts")
    quant = next(
        (fields[name] for name in ("quantization_config", "compression_config", "quantization")
         if fields.get(name)),
        None,
    )  # fmt: skip
    if quant is not None:
        scheme = _scheme(quant) if isinstance(quant, dict) else str(quant)
        if scheme != "fp8_block":
            raise unsupported(subject, scheme[:200])
        return scheme
    name = str(fields.get("dtype") or fields.get("torch_dtype") or "bf16")
    name = name.strip().lower().removeprefix("torch.")
    # Both engines serve an fp32 checkpoint in 16 bits, and those dtypes share one table.
    if name in ("float32", "auto"):
        return "bf16"
    if dtype_name(name) not in dtypes():
        raise unsupported(subject, name[:200])
    return dtype_name(name)


def _scheme(quant: dict[str, Any]) -> str:
    """`fp8_block`, or the name by which to refuse the experts' quantisation."""
    method = str(quant.get("quant_method") or "").strip().lower()
    layers = _objects(quant.get("quantized_layers"))
    algorithms = {
        str(layer.get("quant_algo"))
        for name, layer in layers.items()
        if "experts" in name and "shared" not in name
    }
    algorithm = quant.get("moe_quant_algo") or "+".join(sorted(algorithms))
    if algorithm := str(algorithm or quant.get("quant_algo") or "").upper():
        return f"{_PLAIN_FP8 if algorithm == 'FP8' else algorithm} (modelopt)"
    if groups := list(_objects(quant.get("config_groups")).values()):
        for_experts = [group for group in groups if "expert" in str(group.get("targets")).lower()]
        schemes = {_group_scheme(group) for group in for_experts or groups}
        if schemes == {"fp8_block"}:
            return "fp8_block"
        return " and ".join(sorted(schemes)) + f" ({quant.get('format') or method}, {method})"
    if method == "fp8":
        return _fp8_scheme(quant.get("weight_block_size"))
    bits = quant.get("bits") or quant.get("w_bit")
    return (method or "of an unnamed kind") + (f" ({bits}-bit)" if bits else "")


def _group_scheme(group: dict[str, Any]) -> str:
    weights = _objects(group).get("weights", {})
    kind = f"{'fp' if weights.get('type') == 'float' else 'int'}{weights.get('num_bits')}"
    if kind != "fp8":
        return kind
    if "input_activations" in group and not group["input_activations"]:
        return "FP8 weights with 16-bit activations"
    block = weights.get("block_structure")
    return _fp8_scheme(_BLOCK if block == f"{FP8_BLOCK}x{FP8_BLOCK}" else block)


def _fp8_scheme(block: object) -> str:
    if isinstance(block, list) and [str(side).removesuffix(".0") for side in block] == _BLOCK:
        return "fp8_block"
    return f"FP8 in blocks of {block}" if block else _PLAIN_FP8


def _objects(value: object) -> dict[str, dict[str, Any]]:
    """The members of a JSON object that are objects themselves."""
    members = value.items() if isinstance(value, dict) else ()
    return {name: member for name, member in members if isinstance(member, dict)}
