"""vLLM's tables: one file for each layer, all in one folder."""

import re
from pathlib import Path

from moetune.targets.engine.filler_rows import keys_with_fillers
from moetune.targets.engine.table import read_rows
from moetune.targets.engine.table_files import EngineTableFiles, checked_name
from moetune.targets.engine.table_name import TableName
from moetune.targets.engine.tuned_table import Rows, TunedLayer
from moetune.targets.table_files import Claim
from moetune.targets.vllm.sharding import REFINED_BLOCKS


class VllmTableFiles(EngineTableFiles):
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    backend_flag = "--moe-backend triton"
    success_log = "Using configuration from"
    block_separator = ","
    takes_version_tag = True
    refined_blocks = REFINED_BLOCKS

    def spell_device(self, name: str) -> str:
        word = re.sub(r"[\s/]+", "_", name)
        return "NVIDIA_H200" if "H200" in word.split("_") else word

    def claim(self, path: Path) -> Claim:
        if checked_name(path).block_shape:
            return Claim.LIKELY
        _, version_tag = read_rows(path)
        return Claim.LIKELY if version_tag else Claim.POSSIBLE

    def layer_tables(self, layer: TunedLayer) -> dict[TableName, Rows]:
        table = layer.table_before(layer.name)
        before = table.row_for if table else layer.default
        keys = keys_with_fillers(layer.tuned, [before], table.rows if table else ())
        return {layer.name: {t: layer.tuned[t] if t in layer.tuned else before(t) for t in keys}}
