"""How vLLM and SGLang name their tuning tables, and how each is pointed at a folder of them."""

import math
import re
from dataclasses import dataclass

from moetune.errors import InputError
from moetune.spec import FP8_BLOCK, Shape
from moetune.spec.devices import find_device

MAX_FILE_NAME_BYTES = 255
ENGINE_FP8 = "fp8_w8a8"  # the engines' word for FP8, with or without block scales


@dataclass(frozen=True, slots=True)
class Engine:
    title: str
    variable: str  # names a folder of tables
    backend_flag: str  # selects the Triton kernel, the only one that reads them
    success_log: str  # what the engine logs when it has read a table
    package_folder: str  # where its own tables lie, inside its package


ENGINES = {
    "vllm": Engine(
        "vLLM",
        "VLLM_TUNED_CONFIG_FOLDER",
        "--moe-backend triton",
        "Using configuration from",
        "model_executor/layers/fused_moe/configs",
    ),
    "sglang": Engine(
        "SGLang",
        "SGLANG_MOE_CONFIG_DIR",
        "--moe-runner-backend triton",
        "Using MoE kernel config from",
        "srt/layers/moe/moe_runner/triton_utils/configs",
    ),
}

# Fields cannot be found by splitting: a block shape holds a comma, and `_down` follows any field.
NAME_PATTERN = re.compile(
    r"E=(?P<experts>[1-9][0-9]{0,8}),N=(?P<ffn>[1-9][0-9]{0,8})"
    r",device_name=(?P<device>[^=/\\\x00-\x1f]{0,200}?)"
    r"(?:,dtype=(?P<dtype>[a-z0-9_]{1,40}?))?"
    r"(?:,block_shape=\[(?P<block_n>[0-9]{1,6}),(?P<space> ?)(?P<block_k>[0-9]{1,6})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?"
    r"(?:,backend=(?P<backend>[a-z0-9_]{1,40}?))?"
    r"(?P<down>_down)?\.json",
    re.IGNORECASE,
)
_BLOCK_FP8 = (ENGINE_FP8, (FP8_BLOCK, FP8_BLOCK))


@dataclass(frozen=True, slots=True)
class TableName:
    """The fields of a table's file name. H, top-k and the activation are not among them."""

    experts: int
    ffn: int
    device: str  # in the engine's spelling
    dtype: str | None = None  # the engine's word; bf16 and fp16 share the file that has none
    block_shape: tuple[int, int] | None = None
    per_channel: bool = False
    down: bool = False  # for the second GEMM alone
    backend: str | None = None  # set in the tables of kernels other than Triton's

    @classmethod
    def of(cls, engine: str, device: str, shape: Shape) -> "TableName":
        """The name under which `engine` looks for this layer's table."""
        device = spell_device(engine, device)
        if shape.dtype != "fp8_block":
            return cls(shape.experts, shape.ffn, device)
        block = fp8_block_size(engine, shape)
        return cls(shape.experts, shape.ffn, device, ENGINE_FP8, (block, block))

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

    @property
    def key_dtype(self) -> str:
        """One word for the quantisation fields: moetune's own, where it has one."""
        if (self.dtype, self.block_shape) == _BLOCK_FP8 and not self.per_channel:
            return "fp8_block"
        # No engine asks for a file that says `dtype=bf16`, so it must not pass for the plain one.
        word = f"named_{self.dtype}" if self.dtype in ("bf16", "fp16", "fp8_block") else self.dtype
        block = "_block{}x{}".format(*self.block_shape) if self.block_shape else ""
        return (word or "bf16") + block + ("_per_channel" if self.per_channel else "")

    def format(self, engine: str) -> str:
        """The file name; refused unless it is one path component that reads back the same."""
        text = f"E={self.experts},N={self.ffn},device_name={self.device}"
        if self.dtype:
            text += f",dtype={self.dtype}"
        if self.block_shape:
            space = " " if engine == "sglang" else ""
            text += f",block_shape=[{self.block_shape[0]},{space}{self.block_shape[1]}]"
        if self.per_channel:
            text += ",per_channel_quant=True"
        text += "_down.json" if self.down else ".json"
        if self.parse(text) != self or len(text.encode(errors="replace")) > MAX_FILE_NAME_BYTES:
            raise InputError(f"the device name {self.device!r} cannot be part of a file name")
        return text


def spell_device(engine: str, device: str) -> str:
    """The device as `engine` writes it in a file name."""
    known = find_device(device)
    name = known.name if known else device
    if engine == "sglang":
        return name.replace(" ", "_")
    name = re.sub(r"[\s/]+", "_", name)
    return "NVIDIA_H200" if "H200" in name.split("_") else name


def fp8_block_size(engine: str, shape: Shape) -> int:
    """The side of the scale blocks with which `engine` runs a block FP8 layer.

    vLLM splits the checkpoint's blocks when they do not divide a rank's share of an expert.
    """
    smaller = math.gcd(FP8_BLOCK, shape.ffn, shape.hidden)
    return smaller if engine == "vllm" and shape.ffn % FP8_BLOCK and smaller >= 32 else FP8_BLOCK


def file_name(engine: str, device: str, shape: Shape) -> str:
    """The file that `engine` looks for when it serves this layer on this device."""
    return TableName.of(engine, device, shape).format(engine)


def version_folder(triton: str) -> str:
    """SGLang's folder for a Triton version. Its loader fails on any part that is not a number."""
    found = re.match(r"[0-9]{1,4}(\.[0-9]{1,4}){0,3}", triton)
    if found is None:
        raise InputError(f"a Triton version looks like 3.6.0, not {triton!r}")
    return "triton_" + "_".join([*found[0].split("."), "0", "0"][: max(3, found[0].count(".") + 1)])


def folder_version(folder: str) -> tuple[int, ...] | None:
    """The Triton version that one of SGLang's folders is named after; None for other names."""
    if re.fullmatch(r"triton(_[0-9]{1,4}){1,4}", folder) is None:
        return None
    return tuple(int(part) for part in folder.split("_")[1:])
