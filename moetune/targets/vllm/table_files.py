"""vLLM's tables: one file for each layer, all in one folder."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from moetune.spec import FP8_BLOCK, Device, Shape
from moetune.targets.engine.export_report import ExportedFile
from moetune.targets.engine.filler_rows import keys_with_fillers
from moetune.targets.engine.formats import group_size
from moetune.targets.engine.launch import is_amd
from moetune.targets.engine.table import read_rows
from moetune.targets.engine.table_files import UNKNOWN_KERNEL, EngineTableFiles, checked_name
from moetune.targets.engine.table_name import TableName
from moetune.targets.engine.tuned_table import Rows, TunedLayer
from moetune.targets.engine.warning_line import has_spaced_block
from moetune.targets.table_files import Claim
from moetune.targets.vllm.device_names import spell_device
from moetune.targets.vllm.rules import to_row
from moetune.weights import CHANNEL_INT8, CHANNEL_INT8_A16, TENSOR_FP8

_OWN_WARNING = re.compile(
    r"vllm/model_executor/|\[[\w./]*fused_moe\.py:[0-9]+\]|WARNING [0-9 :-]+ fused_moe\.py"
)


class VllmTableFiles(EngineTableFiles):
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    backend_flag = "--moe-backend triton"
    success_log = "Using configuration from"
    block_separator = ","
    takes_version_tag = True

    def spell_device(self, name: str) -> str:
        return spell_device(name)

    def name_for_word(self, experts: int, ffn: int, device: str, dtype: str) -> TableName | None:
        name = TableName.of_key_dtype(experts, ffn, device, dtype)
        if name is None:
            return None
        # Its names have no word for int8 activations, and none for a scale on each channel.
        word = None if name.dtype == "int8_w8a8" else name.dtype
        return replace(name, dtype=word, per_channel=False)

    def claim_warning(self, line: str, name: TableName) -> Claim:
        if _OWN_WARNING.search(line):
            return Claim.CERTAIN
        is_own = "/vllm/" in line or (name.block_shape and not has_spaced_block(line))
        return Claim.LIKELY if is_own else Claim.POSSIBLE

    def rival_kernel(self, name: TableName, device: Device, shape: Shape | None) -> str | None:
        if is_amd(device):  # AITER runs only if a variable asks for it
            return None
        if shape and shape.weights in (CHANNEL_INT8, CHANNEL_INT8_A16):
            return None
        if not device.capability:
            return UNKNOWN_KERNEL
        if name.dtype is None:
            if device.capability < 90:
                return None
            return "FlashInfer's CuTe-DSL kernel" if device.capability == 90 else "FlashInfer"
        if name.dtype != "fp8_w8a8":
            return "Humming or Marlin"
        if device.capability < 89:  # no FP8 arithmetic
            return "Marlin"
        if name.block_shape is None:
            return _rival_without_blocks(device, shape)
        is_whole_layer = shape is None or shape.ep_size == 1
        # The kernels that are ranked higher take only whole blocks, and need Hopper or later.
        if name.block_shape != (FP8_BLOCK, FP8_BLOCK) or device.capability == 89:
            return None
        return None if device.capability == 90 and is_whole_layer else "FlashInfer or DeepGEMM"

    def claim(self, path: Path) -> Claim:
        if checked_name(path).block_shape:
            return Claim.LIKELY
        _, version_tag = read_rows(path)
        return Claim.LIKELY if version_tag else Claim.POSSIBLE

    def layer_tables(self, layer: TunedLayer) -> dict[TableName, Rows]:
        table = layer.table_before(layer.name)
        before = table.row_for if table else layer.default
        keys = keys_with_fillers(layer.tuned, [before], table.rows if table else ())
        rows = {t: layer.tuned[t] if t in layer.tuned else before(t) for t in keys}
        return {layer.name: {t: to_row(row, layer.shape) for t, row in rows.items()}}

    def export_warnings(self, out: Path, written: Sequence[ExportedFile]) -> Iterator[str]:
        dtypes = {file.tuned_dtype for file in written}
        if CHANNEL_INT8.name in dtypes:
            yield (
                f"vLLM gives {CHANNEL_INT8.name} the file name of 16-bit weights, so keep this"
                " folder from servers that run the same layer in bf16 or fp16"
            )
        if any(map(group_size, dtypes)):
            yield "an AWQ checkpoint reaches vLLM's Triton kernel through --quantization moe_wna16"


def _rival_without_blocks(device: Device, shape: Shape | None) -> str | None:
    """For FP8 with a scale for each row or each matrix."""
    if shape and shape.weights is TENSOR_FP8 and device.capability >= 90:
        return "FlashInfer or CUTLASS (unless `quant_method` is fp8, with dynamic scales)"
    return "CUTLASS" if device.capability in range(90, 110) else None
