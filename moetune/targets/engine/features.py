"""The tile of an engine's row, for the search's cost model."""

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Device, Shape
from moetune.targets.engine.formats import group_size
from moetune.targets.engine.launch import GROUPED_TILE, Tile, smem_bytes
from moetune.targets.tiles import Gemm, GemmKernel, GemmTile, TileFeatures


class EngineFeatures(TileFeatures):
    priors = "vllm"  # SGLang's kernel descends from vLLM's

    def kernels(self, config: Config, device: Device, shape: Shape) -> dict[str, GemmKernel]:
        """One tile for both GEMMs. The search varies no separate row for the down GEMM."""
        is_grouped = group_size(shape.dtype) is not None
        try:
            row = Tile.of({**GROUPED_TILE, **config} if is_grouped else config, device)
        except KeyError as error:
            raise IllegalConfigError(f"the config lacks {error.args[0]}") from None
        if not all(isinstance(size, int) for size in row):
            raise IllegalConfigError("a tile's sizes must be whole numbers")
        tile = GemmTile(
            # vLLM's default for groups has fewer rows than an instruction, which pads them.
            block_m=max(row.block_m, 16) if is_grouped else row.block_m,
            block_n=row.block_n,
            block_k=row.block_k,
            stages=row.stages,
            warps=row.warps,
            group=row.group_m,
            tma=int(bool(config.get("USE_TMA"))),
        )
        return {"gemms": GemmKernel((Gemm.UP, Gemm.DOWN), tile, smem_bytes(row, device, shape))}


FEATURES = EngineFeatures()
