"""The line that an engine logs when it has no table for a layer."""

import re

from moetune.errors import InputError
from moetune.targets.engine.table_name import NAME_PATTERN, TableName


def unwrapped(text: str) -> str:
    """A pasted line without a terminal's colours and line breaks."""
    return re.sub(r"\x1b\[[0-9;]*m|[ \t]{0,200}[\r\n]\s*", "", text)


def has_spaced_block(text: str) -> bool:
    """SGLang writes a block's sides as Python prints a list, and vLLM once did."""
    return re.search(r"block_shape=\[[0-9]+, ", text, re.IGNORECASE) is not None


def table_named_in(line: str) -> TableName | None:
    """The table that a warning asks for. It may name the same one in several folders."""
    names = [name for found in NAME_PATTERN.finditer(line) if (name := TableName.parse(found[0]))]
    layers = {(name.experts, name.ffn, name.device, name.key_dtype) for name in names}
    if len(layers) > 1:
        raise InputError(f"the warning names {len(layers)} different tables: paste one line")
    return min(names, key=lambda name: name.down, default=None)
