"""The line that an engine logs when it has no table for a layer."""

import re
from dataclasses import dataclass

from moetune.errors import InputError
from moetune.spec import FP8_BLOCK
from moetune.targets.engine.names import ENGINE_FP8, NAME_PATTERN, TableName

MAX_WARNING_LENGTH = 2**16


@dataclass(frozen=True, slots=True)
class MissingTable:
    engine: str
    name: TableName

    @property
    def dtype(self) -> str:
        name = self.name
        split = self.engine == "vllm" and name.dtype == ENGINE_FP8 and name.ffn % FP8_BLOCK
        # vLLM names the smaller blocks into which it splits the checkpoint's.
        return "fp8_block" if split and name.block_shape in ((64, 64), (32, 32)) else name.key_dtype


def parse_warning(text: str) -> MissingTable:
    """The table that a pasted warning asks for, whatever log prefix or line wrapping it has."""
    if len(text) > MAX_WARNING_LENGTH:
        raise InputError(f"a warning line is at most {MAX_WARNING_LENGTH:,} characters long")
    text = re.sub(r"\x1b\[[0-9;]*m|[ \t]{0,200}[\r\n]\s*", "", text)
    matches = list(NAME_PATTERN.finditer(text))
    names = [name for found in matches if (name := TableName.parse(found[0]))]
    if not names:
        raise InputError(
            f'{text[:80]!r} is not an engine\'s "Using default MoE config" warning: paste the'
            " whole line, in quotes, with its E=...,N=...,device_name=....json"
        )
    layers = {(name.experts, name.ffn, name.device, name.key_dtype) for name in names}
    if len(layers) > 1:
        raise InputError(f"the warning names {len(layers)} different tables: paste one line")
    # Older SGLang releases use vLLM's wording, so the path counts as well.
    from_sglang = re.search(r"MoE ?kernel ?config|sglang/srt/|configs/triton_[0-9]", text)
    is_sglang = from_sglang or matches[0]["space"] or names[0].per_channel
    return MissingTable("sglang" if is_sglang else "vllm", names[0])
