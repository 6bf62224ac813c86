"""Which layers the package ships tables for, and writing those tables."""

from collections.abc import Iterator
from pathlib import Path

from moetune.formats.tables import read_table, write_table
from moetune.spec import DEFAULT_TOKENS, BackwardShape, Origin, Shape
from moetune.table import Table
from moetune.table.shipped import FOLDER, shipped_path, shipped_table

__all__ = ["FOLDER", "LAYERS", "TOKENS", "shipped_table", "write_shipped"]

# One rank's layer, by model and tensor-parallel or expert-parallel size.
LAYERS = {
    "reference-128": Shape(128, 8, 2048, 1024),
    "reference-256": Shape(256, 8, 2048, 1024),
    "qwen3-30b-tp1": Shape(128, 8, 2048, 768),
    "qwen3-30b-fp8-tp1": Shape(128, 8, 2048, 768, "fp8_block"),
    "qwen3-30b-fp8-channel-tp1": Shape(128, 8, 2048, 768, "fp8_channel"),
    "qwen3-30b-int4-tp1": Shape(128, 8, 2048, 768, "int4_g128"),
    "qwen3-30b-nvfp4-tp1": Shape(128, 8, 2048, 768, "nvfp4"),
    "qwen3-235b-tp8": Shape(128, 8, 4096, 192),
    "qwen3-235b-ep8": Shape(16, 8, 4096, 1536).in_variant(8),
    "mixtral-8x7b-tp1": Shape(8, 2, 4096, 14336),
    "mixtral-8x7b-tp2": Shape(8, 2, 4096, 7168),
    "mixtral-8x7b-fp8-tensor-tp2": Shape(8, 2, 4096, 7168, "fp8_tensor"),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
    "deepseek-v3-fp8-tp8": Shape(256, 8, 7168, 256, "fp8_block"),
    "deepseek-v3-awq-tp8": Shape(256, 8, 7168, 256, "int4_g64"),
    "kimi-k2-int4-tp8": Shape(384, 8, 7168, 256, "int4_g32"),
    "gpt-oss-120b-tp1": Shape(128, 4, 2880, 2880, "mxfp4"),
    "gpt-oss-20b-tp1": Shape(32, 4, 2880, 2880, "mxfp4"),
    "qwen3-30b-tp1-backward": BackwardShape(128, 8, 2048, 768),
    "mixtral-8x7b-tp4-backward": BackwardShape(8, 2, 4096, 3584),
}
# Where a layer has other token counts than its op's. Training and long prefills go past 4,096.
TOKENS = {
    "qwen3-30b-tp1": (*DEFAULT_TOKENS, 8192),
    "qwen3-235b-tp8": (*DEFAULT_TOKENS, 8192),
    "deepseek-v3-tp8": (*DEFAULT_TOKENS, 8192, 16384),
}


def write_shipped(table: Table, folder: Path) -> Iterator[tuple[Path, Table]]:
    """Put the measured rows of `LAYERS` into each device's file, whose other rows stay."""
    for name in table.device_names:
        own = table.for_device(name)
        rows = [
            entry
            for entry in own.entries
            if entry.origin is Origin.MEASURED
            and (entry.key.target, entry.key.routing) == ("native", "uniform")
            and entry.key.shape in LAYERS.values()
        ]
        if rows:
            path = shipped_path(folder, name)
            merged = (read_table(path) if path.is_file() else Table()).updated(rows, own.devices)
            write_table(merged, path)
            yield path, merged
