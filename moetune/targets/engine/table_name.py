"""The fields of a table's file name, which both engines build alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from moetune.errors import InputError
from moetune.weights import GROUP_INT8, INT4, weight_format

MAX_FILE_NAME_BYTES = 255

# The weight formats under whose own names imported files are stored, and the `dtype=` word in each
# one's file name. The format's block of scales, if it has one, follows as `block_shape=`. Where
# formats share a name, an imported file is stored under the first.
DTYPE_WORDS: Mapping[str, str | None] = {
    "bf16": None,
    "fp16": None,
    "fp8_block": "fp8_w8a8",
}

# The other formats that are tuned for the engines, and their words as `key_dtype` has them. An
# imported file is stored under the word, since it does not always tell which format was meant.
KEY_WORDS: Mapping[str, str] = {
    "fp8_tensor": "fp8_w8a8",
    "fp8_channel": "fp8_w8a8_per_channel",
    **{weights.name: "int4_w4a16" for weights in INT4},  # a group size is in no file's name
    "int8_channel": "int8_w8a8_per_channel",
    "int8_channel_a16": "int8_w8a16",
    **{weights.name: "int8_w8a16" for weights in GROUP_INT8},
}

# Fields cannot be found by splitting: a block shape holds a comma, and `_down` follows any field.
NAME_PATTERN = re.compile(
    r"E=(?P<experts>[1-9][0-9]{0,8}),N=(?P<ffn>[1-9][0-9]{0,8})"
    r",device_name=(?P<device>[^=/\\\x00-\x1f]{0,200}?)"
    r"(?:,dtype=(?P<dtype>[a-z0-9_]{1,40}?))?"
    r"(?:,block_shape=\[(?P<block_n>[0-9]{1,6}), ?(?P<block_k>[0-9]{1,6})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?"
    r"(?:,backend=(?P<backend>[a-z0-9_]{1,40}?))?"
    r"(?P<down>_down)?\.json",
    re.IGNORECASE,
)
# `TableName.key_dtype` of the formats that the engines' Triton kernels take.
_KEY_DTYPE = re.compile(
    r"(?P<word>(fp8|int8)_w8a(8|16)|int4_w4a16|float32)"
    r"(?:_block(?P<block_n>[0-9]{1,6})x(?P<block_k>[0-9]{1,6}))?(?P<per_channel>_per_channel)?"
)


def engine_word(dtype: str) -> str:
    return KEY_WORDS.get(dtype, dtype)


def formats_called(word: str) -> list[str]:
    """Those of `KEY_WORDS` for which the engines' scripts take this word."""
    return [name for name, own in KEY_WORDS.items() if own.removesuffix("_per_channel") == word]


def block_fp8_word(side: int) -> str:
    """For block FP8 in square blocks that moetune does not tune the engine in."""
    return f"fp8_w8a8_block{side}x{side}"


@dataclass(frozen=True, slots=True)
class TableName:
    """The fields of a table's file name. H, top-k and the activation are not among them."""

    experts: int
    ffn: int
    device: str  # in the engine's spelling
    dtype: str | None = None  # the engine's word
    block_shape: tuple[int, int] | None = None
    per_channel: bool = False
    down: bool = False  # for the second GEMM alone
    backend: str | None = None  # set in the tables of kernels other than Triton's

    @classmethod
    def parse(cls, text: str) -> "TableName | None":
        """The fields of a file name, or None if it is not a table's."""
        found = NAME_PATTERN.fullmatch(text)
        if found is None:
            return None
        return cls(
            int(found["experts"]),
            int(found["ffn"]),
            found["device"],
            found["dtype"] and found["dtype"].lower(),
            (int(found["block_n"]), int(found["block_k"])) if found["block_n"] else None,
            bool(found["per_channel"]),
            bool(found["down"]),
            found["backend"],
        )

    @classmethod
    def of_key_dtype(cls, experts: int, ffn: int, device: str, dtype: str) -> "TableName | None":
        """With every field that the word spells out. An engine may leave some out of its names."""
        found = _KEY_DTYPE.fullmatch(dtype)
        if found is None:
            return None
        block = (int(found["block_n"]), int(found["block_k"])) if found["block_n"] else None
        return cls(experts, ffn, device, found["word"], block, bool(found["per_channel"]))

    @property
    def key_dtype(self) -> str:
        """One word for the quantisation fields: moetune's own, where it has one."""
        for dtype, its_word in DTYPE_WORDS.items():
            its_fields = its_word, weight_format(dtype).scale_block, False
            if (self.dtype, self.block_shape, self.per_channel) == its_fields:
                return dtype
        # No engine asks for a file that says `dtype=bf16`, so it must not pass for the plain one.
        word = f"named_{self.dtype}" if self.dtype in DTYPE_WORDS else self.dtype
        block = "_block{}x{}".format(*self.block_shape) if self.block_shape else ""
        return (word or "bf16") + block + ("_per_channel" if self.per_channel else "")

    def format(self, block_separator: str) -> str:
        """The file name; refused unless it is one path component that reads back the same."""
        text = f"E={self.experts},N={self.ffn},device_name={self.device}"
        if self.dtype:
            text += f",dtype={self.dtype}"
        if self.block_shape:
            text += f",block_shape=[{block_separator.join(map(str, self.block_shape))}]"
        if self.per_channel:
            text += ",per_channel_quant=True"
        text += "_down.json" if self.down else ".json"
        if self.parse(text) != self or len(text.encode(errors="replace")) > MAX_FILE_NAME_BYTES:
            raise InputError(f"the device name {self.device!r} cannot be part of a file name")
        return text
